"""The data sets that go by a name."""

import errno
import hashlib
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from veles_lite.data.dataset import held_out
from veles_lite.data.files.idx import read_idx_folder
from veles_lite.data.files.loaded import Loaded, RawSplit
from veles_lite.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.devices import cache
from veles_lite.devices.temporary import process_folder
from veles_lite.errors import BadFormatError, VelesError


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
    return _digits() if name == "digits" else replace(_read_files(name), classes=DOWNLOADS[name].classes)


def _digits() -> Loaded:
    """Optical Recognition of Handwritten Digits: E. Alpaydin and C. Kaynak, UCI, CC BY 4.0. Values are 0 to 16."""
    with np.load(Path(__file__).with_name("digits.npz")) as file:
        whole = RawSplit(file["images"][..., None] / np.float32(16), file["labels"])
    train, test = map(whole.take, held_out(len(whole.x), 0.2))
    return Loaded({"train": train, "test": test}, _DIGITS, Preprocessing(images=ImageFormat(8, 8, 1)))


def _read_files(name: str) -> Loaded:
    download = DOWNLOADS[name]
    if download.installed and all((download.installed / file).is_file() for file in download.md5):
        return read_idx_folder(download.installed)
    with suppress(OSError, BadFormatError):
        loaded = read_idx_folder(kept := cache.cache_folder() / "data" / name)
        # Checked afterwards, so that a file deleted meanwhile doesn't go unnoticed.
        if all(_md5((kept / file).read_bytes()) == md5 for file, md5 in download.md5.items()):
            return loaded
    # The files are gathered outside the cache, which may be deleted meanwhile.
    with tempfile.TemporaryDirectory(dir=process_folder(executable=False), ignore_cleanup_errors=True) as folder:
        for file in download.md5:
            _obtain(name, Path(folder, file))
        return read_idx_folder(Path(folder))


def _obtain(name: str, path: Path) -> None:
    """Copies one of the data set's files from the cache to `path`, or downloads it there and caches it."""
    download = DOWNLOADS[name]
    entry, url, md5 = f"data/{name}/{path.name}", download.url + path.name, download.md5[path.name]
    try:
        if kept := cache.read(entry, lambda file: _md5(file.read()) == md5):
            with kept:
                path.write_bytes(kept.read())
            return
        import pooch  # slow to import

        pooch.retrieve(url, f"md5:{md5}", path.name, path.parent)
        with suppress(VelesError):  # the run has its copy
            cache.write(entry, [path.read_bytes()]).close()
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise VelesError(f"{path} can't be written: {error.strerror}. Set TMPDIR to a folder with room.") from None
        cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
        package = f", or install Debian's dataset-{name}" if download.installed else ""
        raise VelesError(
            f"{url} can't be downloaded ({cause}). "
            f"Put {', '.join(download.md5)} in {(cache.cache_folder() / entry).parent}{package}."
        ) from None


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
