"""The data sets that go by a name."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from veles_lite.devices.cache import cache_folder
from veles_lite.errors import VelesError
from veles_lite.units.data.dataset import held_out
from veles_lite.units.data.files.idx import read_idx_folder
from veles_lite.units.data.files.loaded import Loaded, Part
from veles_lite.units.data.preprocessing import ImageFormat, Preprocessing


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


NAMES = ("digits", *DOWNLOADS)


def read_named(name: str) -> Loaded:
    return _digits() if name == "digits" else replace(read_idx_folder(_obtain(name)), classes=DOWNLOADS[name].classes)


def _digits() -> Loaded:
    """Optical Recognition of Handwritten Digits: E. Alpaydin and C. Kaynak, UCI, CC BY 4.0. Values are 0 to 16."""
    with np.load(Path(__file__).with_name("digits.npz")) as file:
        whole = Part(file["images"][..., None] / np.float32(16), file["labels"])
    train, test = map(whole.take, held_out(len(whole.x), 0.2))
    return Loaded({"train": train, "test": test}, _DIGITS, Preprocessing(images=ImageFormat(8, 8, 1)))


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
