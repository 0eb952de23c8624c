"""Pretrained models, from folders as the Hugging Face Hub has them."""

from collections.abc import Callable

from veles_lite import limits
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError
from veles_lite.models.contents import Contents
from veles_lite.models.model import Model
from veles_lite.models.pretrained import bert, gpt2, resnets, vit
from veles_lite.models.pretrained.config import FROM_TORCH
from veles_lite.models.pretrained.folder import ADAPTER, MODULES, Folder, Pretrained
from veles_lite.models.source import CONFIG
from veles_lite.snapshot import is_foreign
from veles_lite.units.networks.building import build_network

_FAMILIES: dict[str, Callable[[Folder], Pretrained]] = {
    "bert": bert.load_bert,
    "roberta": bert.load_bert,
    "xlm-roberta": bert.load_bert,
    "distilbert": bert.load_distilbert,
    "gpt2": gpt2.load_gpt2,
    "vit": vit.load_vit,
    "dinov2": vit.load_dinov2,
    "resnet": resnets.load_transformers_resnet,
}


def folder_of_weights(contents: Contents, name: str) -> Folder | None:
    """If the file of this name holds a pretrained model's weights."""
    if is_foreign(data := contents.read(name)) and (contents.has(CONFIG) or resnets.holds_a_resnet(data)):
        return Folder(contents, weights=name)
    return None


def load_pretrained(folder: Folder, device: Device, batch_size: int) -> Model:
    kind = folder.kind
    if kind and kind not in _FAMILIES:
        raise BadFormatError(
            f"its model_type is {kind!r}, and those that load directly are {', '.join(_FAMILIES)} and timm's plain "
            f"ResNets. {FROM_TORCH}"
        )
    if folder.contents.has(ADAPTER):
        raise BadFormatError(f"it has an {ADAPTER}. Merge the adapter with peft's merge_and_unload, and save that.")
    if folder.contents.has(MODULES) and _FAMILIES.get(kind) not in (bert.load_bert, bert.load_distilbert):
        raise BadFormatError(f"its {MODULES} needs a model of BERT's kind. {FROM_TORCH}")
    try:
        with limits.bounded(0):
            layers, loss, signature = _FAMILIES.get(kind, resnets.load_timm_resnet)(folder)
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise BadFormatError(f"its settings and its weights don't fit each other ({error!r}).") from None
    folder.require_all_taken()
    return Model(build_network(layers), loss, signature, device, batch_size)
