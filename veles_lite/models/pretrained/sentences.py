"""What sentence-transformers puts around an encoder: a prompt, pooling, dense layers and normalization."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import FROM_TORCH, Config
from veles_lite.models.pretrained.folder import MODULES, WEIGHTS, Folder, filled
from veles_lite.units.layers.activations import Relu, Sigmoid, Tanh
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import L2Norm
from veles_lite.units.layers.pooling import GlobalAvgPooling, GlobalMaxPooling
from veles_lite.units.layers.reshaping import Identity
from veles_lite.units.layers.tokens import FirstStep
from veles_lite.units.networks.blocks import Concat
from veles_lite.units.networks.network import LayerLike

_POOLS: dict[str, Callable[..., Layer]] = {"cls": FirstStep, "max": GlobalMaxPooling, "mean": GlobalAvgPooling}
_POOL_FLAGS = {"cls": "pooling_mode_cls_token", "max": "pooling_mode_max_tokens", "mean": "pooling_mode_mean_tokens"}
_SIGMOID = "torch.nn.modules.activation.Sigmoid"
_ACTIVATIONS: dict[str, Callable[[], Layer] | None] = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": Tanh,
    "torch.nn.modules.activation.ReLU": Relu,
    _SIGMOID: Sigmoid,
}
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}


class Sentences:
    """Without the library's files, an embedding is the mean of the tokens' states."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._modules = folder, _modules(folder)
        self.pools = bool(self._modules[1:])
        """Whether it makes an embedding, and so passes over any head."""
        whole = folder.settings("config_sentence_transformers.json")
        self._is_cross_encoder = whole.choose(
            "model_type", {"SentenceTransformer": False, "CrossEncoder": True}, "SentenceTransformer"
        )
        self.prompt = str(whole.take("prompts", dict[str, str]()).get(whole.take("default_prompt_name", "")) or "")
        self._kept_features, self._activation = whole.take("truncate_dim", 0), _stated_activation(folder.config, whole)
        whole.ignore("similarity_fn_name keep_in_fp32_modules")
        whole.finish()

        text = folder.settings(next(iter(folder.contents.matching("sentence_*_config.json")), "sentence_config.json"))
        task = "sequence-classification" if self._is_cross_encoder else "feature-extraction"
        theirs, ours = _OUTPUTS[task]
        text.require(transformer_task=task, module_output_name=ours)
        text.require(modality_config={"text": {"method": "forward", "method_output_name": theirs}})
        text.ignore("unpad_inputs")
        self.lowers, self.max_length = text.take("do_lower_case", False), text.take("max_seq_length", 0)
        text.finish()

    def after_the_scores(self, count: int) -> list[Layer]:
        """A cross-encoder's activation, for so many scores."""
        name = self._activation or (_SIGMOID if self._is_cross_encoder and count == 1 else "")
        return [make()] if (make := _ACTIVATIONS.get(name)) else []

    def embedding(self, features: int) -> list[LayerLike]:
        """The layers that make one of the tokens' states. The last is named "features"."""
        if not self.pools:
            return [GlobalAvgPooling(name="features")]
        (_, place), *others = self._modules[1:]
        pools = self._pools(self._folder.settings(f"{place}/config.json"))
        name = "pool" if others or self._kept_features or pools[1:] else "features"
        layers: list[LayerLike] = [Concat(*(pool() for pool in pools), name=name) if pools[1:] else pools[0](name=name)]
        features *= len(pools)
        for kind, place in others:
            config = self._folder.settings(f"{place}/config.json")
            config.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
            if kind == "Dense":
                dense, activation = self._dense(config, place)
                layers += [dense, activation()] if activation else [dense]
                features = dense.outputs
            else:
                layers.append(L2Norm())
            config.finish()
        if 0 < self._kept_features < features:
            first = FullyConnected(self._kept_features, bias=False)
            layers.append(filled(first, weights=np.eye(features, self._kept_features, dtype=np.float32)))
        if not isinstance(last := layers[-1], Layer):
            return [*layers, Identity(name="features")]
        last.name = "features"
        return layers

    def _pools(self, config: Config) -> list[Callable[..., Layer]]:
        flagged = [mode for mode, key in _POOL_FLAGS.items() if config.take(key, False)]
        modes = config.optional("pooling_mode") or flagged
        modes = [modes] if isinstance(modes, str) else modes
        config.require(pooling_mode_mean_sqrt_len_tokens=False, pooling_mode_weightedmean_tokens=False)
        config.require(pooling_mode_lasttoken=False)
        if not modes or not {*modes} <= _POOLS.keys():
            config.refuse("pooling_mode", f"It can be one or more of {', '.join(_POOLS)}.")
        if self.prompt:
            config.require(include_prompt=True)
        config.ignore("*embedding_dimension include_prompt")
        config.finish()
        return [_POOLS[mode] for mode in modes]

    def _dense(self, config: Config, place: str) -> tuple[FullyConnected, Callable[[], Layer] | None]:
        config.require(use_residual=False)
        config.ignore("in_features out_features")  # the weights tell these
        activation = config.choose("activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh")
        own, has_bias = Folder(self._folder.contents, weights=f"{place}/{WEIGHTS}"), config.take("bias", True)
        state = own.linear("linear") if has_bias else {"weights": own.take("linear.weight", 2).T}
        own.require_all_taken()
        return filled(FullyConnected(state["weights"].shape[1], bias=has_bias), **state), activation


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    if not folder.contents.has(MODULES):
        return []
    listed = [Config(MODULES, module) for module in folder.json(MODULES)]
    kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", module.take("type", "")) for module in listed]
    if not re.fullmatch("Transformer( Pooling( Dense| Normalize)*)?", " ".join(kinds)):
        raise BadFormatError(
            f"its {MODULES} has {', '.join(kinds)}. It can have Transformer and Pooling, and then Dense and Normalize. "
            + FROM_TORCH
        )
    listed[0].require(path="")
    for module in listed[1:]:
        if not re.fullmatch(r"\w[\w.-]*", module.take("path", "")):
            module.refuse("path", "It must be a folder beside that file.")
    return [(kind, module.take("path", "")) for kind, module in zip(kinds, listed, strict=True)]


def _stated_activation(config: Config, whole: Config) -> str:
    """Three versions of the library each wrote it in another place."""
    nested = Config(config.name, config.take("sentence_transformers", {}))
    places = (whole, "activation_fn"), (nested, "activation_fn"), (config, "sbert_ce_default_activation_function")
    names = {name: name for name in ("", *_ACTIVATIONS)}
    return next(filter(None, [source.choose(key, names, "") for source, key in places]), "")
