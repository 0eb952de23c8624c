"""Data sets by name or by path."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from veles_lite.devices.cache import cache_folder
from veles_lite.errors import BadFormatError, VelesError, suggest
from veles_lite.units.data.dataset import Dataset, Split, hold_out
from veles_lite.units.data.idx import read_idx_folder


@dataclass(frozen=True)
class Download:
    """A data set in IDX files, with the checksums that its publishers give."""

    url: str
    md5: dict[str, str]
    classes: tuple[str, ...]
    installed: Path | None = None
    """Where a system package puts the same files."""


_DIGITS = tuple("0123456789")
DOWNLOADS = {
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        Path("/usr/share/datasets/fashion-mnist"),
    ),
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        _DIGITS,
    ),
}


def load_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Load "digits", "fashion-mnist", "mnist", or a folder of IDX files. A name wins over a folder like it."""
    if source == "digits":
        return _digits()
    if isinstance(source, str) and source in DOWNLOADS:
        return Dataset(**read_idx_folder(_obtain(source)), classes=DOWNLOADS[source].classes)
    path = Path(source).expanduser()
    if path.is_dir():
        return Dataset(**read_idx_folder(path), classes=None)
    names = ["digits", *DOWNLOADS]
    problem = "is not a folder" if path.exists() else "doesn't exist"
    raise BadFormatError(
        f"{str(source)!r} {problem}. Give a folder of IDX files, or one of: {', '.join(names)}."
        + suggest(str(source).lower(), names)
    )


def _digits() -> Dataset:
    """Optical Recognition of Handwritten Digits: E. Alpaydin and C. Kaynak, UCI, CC BY 4.0. Values are 0 to 16."""
    with np.load(Path(__file__).with_name("digits.npz")) as file:
        train, test = hold_out(Split(file["images"][..., None] / np.float32(16), file["labels"]), 0.2)
    return Dataset(train, test=test, classes=_DIGITS)


def _obtain(name: str) -> Path:
    download = DOWNLOADS[name]
    if download.installed and all((download.installed / file).is_file() for file in download.md5):
        return download.installed
    import pooch  # slow to import

    folder = cache_folder() / "data" / name
    for file, md5 in download.md5.items():
        try:
            pooch.retrieve(download.url + file, f"md5:{md5}", file, folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
            package = f", or install Debian's dataset-{name}" if download.installed else ""
            raise VelesError(
                f"{download.url}{file} can't be downloaded ({cause}). "
                f"Put {', '.join(download.md5)} in {folder}{package}."
            ) from None
    return folder
