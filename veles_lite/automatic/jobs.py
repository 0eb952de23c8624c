"""Looking at the data, and picking the job and its network."""

import itertools
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from veles_lite.automatic import tables
from veles_lite.automatic.settings import Job, Settings
from veles_lite.automatic.table_ensemble import TableEnsemble
from veles_lite.data.files import images
from veles_lite.data.files.label_tables import tables_in
from veles_lite.data.noting import noting_warnings
from veles_lite.data.sources import kind_of
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError, VelesError, spelt
from veles_lite.models.loading import load_model
from veles_lite.units import Dataset, Training, load_dataset
from veles_lite.workflows import classify_images, classify_text, finetune, segment_images

_LOG = logging.getLogger("veles_lite.data")
_MOST_FOR_A_BACKBONE, _LEAST_SIDE_FOR_A_BACKBONE = 5000, 48
_IMAGE_BACKBONE, _TEXT_BACKBONE = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class TrainingPlan:
    job: Job
    data: Dataset
    learner: Training | TableEnsemble


def plan(source: Any, label: str | None, settings: Settings) -> TrainingPlan:
    if kind_of(source) != "table":
        return _for_images(str(source), label, settings)
    table = tables.open_table(source, label, settings)
    if label is None:
        names = ", ".join(filter(None, table.sheet.header))
        raise BadFormatError(f"Name the column to learn with {spelt('label=', '--label')}. {table.name} has: {names}.")
    if settings.job in (None, "images") and isinstance(source, str | Path) and _names_images(table, Path(source)):
        return _for_images(str(Path(source).parent), label, settings)
    return for_table(source, table, label, settings)


def for_table(source: Any, table: Table, label: str, settings: Settings) -> TrainingPlan:
    job, why = (settings.job, "you asked for it") if settings.job else tables.job_for(table, label, settings)
    if job in ("images", "masks"):
        raise BadFormatError(f"The job {job!r} takes a folder of images, and {table.name} names none.")
    may_be_text = job == "text" or (job == "class" and not settings.job)
    if may_be_text and (text := _for_text(source, table, label, settings)):
        return text
    settings.require_meaningful(job)
    data = tables.table_dataset(table, label, settings, regression=job == "number")
    folds = tables.folds_for(data, settings)
    network = "perceptrons and additive models" + f" for each of {folds} folds" * (folds > 1) + ", blended"
    data.notes = {"(job)": f"{job}, since {why}", "(network)": network, **data.notes}
    ensemble = TableEnsemble(data, folds, settings.epochs, balance=settings.balance, scores_the_latest=True)
    return TrainingPlan(job, data, ensemble)


def _names_images(table: Table, path: Path) -> bool:
    """By their whole names, or in a table of little else by the stems of images that lie near it."""
    columns = [[cell.strip() for cell in [*survey.spellings][:20]] for survey in table.surveys.values()]
    if any(all(Path(cell).suffix.lower() in images.SUFFIXES for cell in cells) for cells in columns):
        return True
    if len(columns) > 2:
        return False
    near = itertools.chain(*map(path.expanduser().parent.glob, ("*", "*/*")))
    stems = {file.stem for file in near if file.suffix.lower() in images.SUFFIXES}
    return any(len(cells) >= 20 and stems.issuperset(cells) for cells in columns)


def _for_text(source: Any, table: Table, label: str, settings: Settings) -> TrainingPlan | None:
    asked = settings.job == "text"
    column = settings.texts[0] if asked and len(settings.texts) == 1 else tables.prose_column(table, label, settings)
    if column is None and asked:
        raise BadFormatError("The job 'text' takes one column of texts. Name it in the setting `texts`.")
    held_out_as_usual = (settings.time, settings.group, settings.folds) == (None,) * 3
    if column is None or not (asked or held_out_as_usual):
        return None
    if not (backbone := _backbone(settings, _TEXT_BACKBONE, ["huggingface_hub", "tokenizers"], "text", needed=asked)):
        return None
    settings.require_meaningful("text")
    options: dict[str, Any] = {"epochs": settings.epochs} if settings.epochs else {}
    training = classify_text.workflow(
        source, column, label, backbone, missing="fill", encoding=settings.encoding, balance=settings.balance, **options
    )
    why = "you asked for it" if asked else "one column holds sentences"
    training.data.notes = {"(job)": f"text, since {why}", "(network)": f"{backbone}, fine-tuned"}
    training.data.notes |= table.notes | {label: "label: class", column: "text, as tokens"}
    return TrainingPlan("text", training.data, training)


def _for_images(source: str, label: str | None, settings: Settings) -> TrainingPlan:
    if label is None and kind_of(source) == "images" and (found := _labels_beside(Path(source).expanduser())):
        raise BadFormatError(
            f"If {found} has the images' classes, name their column with {spelt('label=', '--label')}."
        )
    seen = load_dataset(source, label=label, size=settings.size, normalize=True, as_images=True)
    if seen.train.y is None:
        raise BadFormatError(f"{source} has no labels. Put each class's images in a folder, or masks/ beside images/.")
    job: Job = "masks" if len(seen.train.y.shape) > 2 else "images"
    if settings.job not in (None, job):
        raise BadFormatError(f"{source} is laid out for the job {job!r}, not {settings.job!r}.")
    settings.require_meaningful(job)
    options: dict[str, Any] = {"flip": settings.flip, "balance": settings.balance}
    options |= {"epochs": settings.epochs} if settings.epochs else {}
    backbone = None
    if job == "images" and (settings.backbone != "auto" or _suits_a_backbone(source, seen, settings)):
        backbone = _backbone(settings, _IMAGE_BACKBONE, ["huggingface_hub"], "pretrained", needed=False)
    if backbone and settings.size is not None:
        raise BadFormatError(f"{backbone} takes images in a size of its own. Leave out `size`, or pass backbone=none.")
    if settings.pixels and not backbone:
        raise BadFormatError("The setting 'pixels' is for a backbone, and this network trains from scratch.")
    if backbone:
        with noting_warnings(known=seen.warnings):
            training = finetune.workflow(source, backbone, label=label, pixels=settings.pixels, **options)
        network = f"a new head on {backbone}"
    elif job == "masks":
        training, network = segment_images.training_for(seen, **options), "pooling and depooling, from scratch"
    else:
        training, network = classify_images.training_for(seen, **options), "convolutions, from scratch"
    why = "each image has a mask" if job == "masks" else "each image has a class"
    why = "each image has tags" if training.data.preprocessing.tags else why
    training.data.notes = {"(job)": f"{job}, since {why}", "(network)": network, **training.data.notes}
    training.data.warnings += [text for text in seen.warnings if text not in training.data.warnings]
    return TrainingPlan(job, training.data, training)


def _labels_beside(folder: Path) -> Path | None:
    """A table, where the images lie in one place and so can't be sorted by class."""
    found = tables_in(folder)
    homes = {path.parent.name.casefold() for path in images.images_in(folder)} if found else set()
    return found[0] if found and len(homes - {"train", "test", "val", "validation"}) <= 1 else None


def _suits_a_backbone(source: str, data: Dataset, settings: Settings) -> bool:
    """It knows photographs of 8 bits, and is slow for many of them."""
    form = data.preprocessing.images
    ordinary = kind_of(source) == "images" and form is not None and not form.high_bit_depth and settings.size is None
    large = min(data.train.x.shape[1:3]) >= _LEAST_SIDE_FOR_A_BACKBONE
    return ordinary and large and data.train.samples <= _MOST_FOR_A_BACKBONE


def _backbone(settings: Settings, usual: str, modules: list[str], extra: str, *, needed: bool) -> str | None:
    if settings.backbone not in ("auto", "none"):
        return settings.backbone
    if needed and settings.backbone == "none":
        raise BadFormatError("The job 'text' fine-tunes a backbone. To do without one, pass job=class.")
    if needed or settings.backbone == "none":
        return usual if needed else None
    if not all(map(find_spec, modules)):
        _LOG.warning("A pretrained backbone would do better here. Install it with: pip install '.[%s]'", extra)
        return None
    try:
        load_model(usual, device="numpy")
    except VelesError as error:
        _LOG.warning("It trains from scratch, since the backbone isn't to be had: %s", error)
        return None
    return usual
