"""Data sets from arrays, IDX folders and downloads."""

import functools
import gc
import gzip
import hashlib
import http.server
import shutil
import threading
import weakref

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends import unavailable
from veles_lite import BadFormatError, VelesError
from veles_lite.data import named as sources
from veles_lite.data.files import idx as idx_files
from veles_lite.data.preprocessing import Preprocessing, Scaling
from veles_lite.devices import temporary
from veles_lite.units import Dataset, Loader, load_dataset
from veles_lite.units.loading.shuffle import shuffled

IMAGES = np.arange(20 * 6, dtype=np.uint8).reshape(20, 2, 3)
LABELS = np.arange(20, dtype=np.uint8) % 3


def idx(values, code=0x08):
    return bytes([0, 0, code, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()


FILES = {
    "train-images-idx3-ubyte": idx(IMAGES),
    "train-labels-idx1-ubyte": idx(LABELS),
    "t10k-images-idx3-ubyte": idx(IMAGES[:4]),
    "t10k-labels-idx1-ubyte": idx(LABELS[:4]),
}
ZIPPED = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}


def folder_of(path, files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        if content is not None:
            (path / name).write_bytes(content)
    return path


def test_validation_is_a_random_tenth_of_train():
    data = Dataset((np.arange(200.0), np.arange(200) // 100))
    assert (len(data.train.x), len(data.validation.x), data.test) == (180, 20, None)
    assert sorted([*data.train.x[:, 0], *data.validation.x[:, 0]]) == list(range(200))
    assert set(data.validation.y) == {0, 1}
    assert (data.validation.y == data.validation.x[:, 0] // 100).all()


@pytest.mark.parametrize("validation", [IMAGES[..., None], IMAGES[..., None] / 255])
def test_byte_images_are_scaled_also_beside_float_ones(device, validation):
    loader = Loader(Dataset(IMAGES[..., None], validation), 20, shuffle=False)
    loader.initialize(device)
    for _ in range(2):
        loader.run()
        np.testing.assert_allclose(loader.output.read()[..., 0], IMAGES / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": (np.zeros((5, 2)), np.zeros(4))}, "5 samples in x, but 4 in y"),
        ({"train": np.zeros((0, 2))}, "holds no samples"),
        ({"train": np.zeros((1, 2))}, "One sample can't be split"),
        ({"train": [[1, 2], [3, np.nan]]}, "holds nan in sample 1"),
        ({"train": ([1, 2], [1e39, 0.0])}, "y holds 1e.39 in sample 0"),
        ({"train": [[1, 2], [3]]}, "rectangular"),
        ({"train": ([1, 2], ["cat", "dog"])}, "y must hold numbers"),
        ({"train": np.zeros((5, 2)), "test": np.zeros((5, 3))}, "3 in the test set, but 2 in the train set"),
        ({"train": ([1, 2], [0, 1]), "test": [1, 2]}, "both train and test have targets"),
    ],
)
def test_bad_arrays_are_explained(splits, message):
    with pytest.raises(BadFormatError, match=message):
        Dataset(**splits)


def test_data_outlives_the_launches_that_read_it(opencl):
    if opencl.target.shapes != "cpu":
        pytest.skip("only a CPU device reads the host's own memory")
    x = np.ones((20, 2, 3, 1), np.float32)
    loader, alive = Loader(Dataset(x, x), 20), weakref.ref(x)
    loader.initialize(opencl)
    loader.run()
    del x, loader
    gc.collect()
    assert alive() is not None
    opencl.synchronize()
    gc.collect()
    assert alive() is None


@given(st.integers(1, 3000), st.integers(0, 2**31 - 1))
def test_a_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(np.arange(count), count, key)) == list(range(count))


def test_a_shuffle_favours_no_place():
    counts = np.zeros((7, 7))
    for key in np.random.default_rng(0).integers(2**31, size=700):
        counts[np.arange(7), shuffled(np.arange(7), 7, key)] += 1
    # Chi-squared with 36 degrees of freedom stays below 80 in all but one of 30,000 trials.
    assert ((counts - 100) ** 2 / 100).sum() < 80


@pytest.mark.parametrize(
    "files",
    [
        FILES,
        ZIPPED,
        FILES | ZIPPED | {".DS_Store": b"", "._train-images-idx3-ubyte": b"junk", "README": b""},
        {name.replace("-idx", ".idx").upper(): content for name, content in ZIPPED.items()},
        {f"emnist-digits-{name.replace('t10k', 'test')}": content for name, content in FILES.items()},
        FILES | {"t10k-labels-idx1-ubyte": idx(LABELS[:4].astype(">i4"), 0x0C)},
    ],
)
def test_idx_folders_as_users_have_them(tmp_path, files):
    data = load_dataset(folder_of(tmp_path, files))
    assert (len(data.train.x), len(data.validation.x)) == (18, 2)
    assert np.array_equal(data.test.x, IMAGES[:4, :, :, None])
    assert data.test.y.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(("code", "dtype"), [(9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")])
def test_each_type_of_idx(tmp_path, code, dtype):
    (path := tmp_path / "values").write_bytes(idx(values := np.array([[1, -2], [100, 0]], dtype), code))
    assert np.array_equal(idx_files.read_idx(path), values)


def test_a_large_archive_is_unpacked_once_and_again_if_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    path, sizes, read = tmp_path / "images.gz", [], idx_files._read
    monkeypatch.setattr(idx_files, "_read", lambda path, size=-1: sizes.append(size) or read(path, size))
    for start in (0, 70000):
        values = np.arange(start, start + 2**18).astype(">i4").reshape(-1, 8)
        path.write_bytes(gzip.compress(idx(values, 0x0C), 1))
        assert all(np.array_equal(idx_files.read_idx(path), values) for _ in range(3))
    assert sizes.count(-1) == 2
    path.write_bytes(gzip.compress(idx(values, 0x0C)[:-1], 1))
    with pytest.raises(BadFormatError, match="is damaged"):
        idx_files.read_idx(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train-images-idx3-ubyte": idx(IMAGES)[:-1]}, "train-images-idx3-ubyte is damaged"),
        ({"train-images-idx3-ubyte": b"<html>"}, "train-images-idx3-ubyte is not an IDX file"),
        ({"train-images-idx3-ubyte": gzip.compress(idx(IMAGES))}, "add .gz to its name"),
        ({"train-images-idx3-ubyte": None}, "no IDX file of training images"),
        ({"t10k-labels-idx1-ubyte": None}, "no IDX file of test labels"),
        ({"t10k-images-idx3-ubyte": None}, "no IDX file of test images"),
        ({"t10k-labels-idx1-ubyte": idx(LABELS)}, "4 samples in x, but 20 in y"),
        ({"other-train-images-idx3-ubyte": idx(IMAGES)}, "two files of train images"),
        (
            {"validation-images-idx3-ubyte.gz": b"\x1f\x8b", "validation-labels-idx1-ubyte": b""},
            "can't be read",
        ),
    ],
)
def test_a_bad_idx_folder_names_the_file(tmp_path, change, message):
    with pytest.raises(BadFormatError, match=message):
        load_dataset(folder_of(tmp_path, FILES | change))


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(BadFormatError, match="Did you mean 'fashion-mnist'"):
        load_dataset("FashionMNIST")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Points "mnist" at a server on loopback, and gives the folder that it serves."""
    folder = folder_of(tmp_path / "server", ZIPPED)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checksums = {name: hashlib.md5(content).hexdigest() for name, content in ZIPPED.items()}
        download = sources.Download(f"http://127.0.0.1:{server.server_port}/", checksums, ("a", "b", "c"))
        monkeypatch.setitem(sources.DOWNLOADS, "mnist", download)
        monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(temporary, "_folders", {})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_download_is_cached(served):
    assert load_dataset("mnist").classes == ("a", "b", "c")
    for file in served.iterdir():
        file.unlink()
    assert len(load_dataset("mnist").test.x) == 4


def test_a_cached_download_is_read_without_writing(served, monkeypatch):
    load_dataset("mnist")
    monkeypatch.delattr("os.mkdir")
    assert len(load_dataset("mnist").test.x) == 4


def test_a_damaged_download_is_replaced(served, tmp_path):
    load_dataset("mnist")
    (damaged := tmp_path / "cache/data/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"")
    assert len(load_dataset("mnist").test.x) == 4
    assert damaged.read_bytes() == ZIPPED[damaged.name]


def test_a_download_outlives_the_cache(served, tmp_path, monkeypatch):
    def send(handler, source, socket):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        socket.write(source.read())

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", send)
    assert len(load_dataset("mnist").test.x) == 4


def test_a_download_that_cannot_be_cached_lasts_for_the_process(served, tmp_path, caplog):
    (tmp_path / "cache").touch()
    load_dataset("mnist")
    shutil.rmtree(served)
    assert len(load_dataset("mnist").test.x) == 4
    assert caplog.text.count("VELES_LITE_CACHE") == 1


def test_a_download_with_a_wrong_checksum_is_refused(served):
    (served / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS[1:5])))
    with pytest.raises(VelesError, match=r"t10k-labels-idx1-ubyte.gz can't be downloaded \(its checksum is wrong\)"):
        load_dataset("mnist")


def test_debians_fashion_mnist_is_found():
    if not sources.DOWNLOADS["fashion-mnist"].installed.is_dir():
        unavailable("Debian's dataset-fashion-mnist is not installed")
    data = load_dataset("fashion-mnist")
    assert (data.train.x.shape, len(data.validation.x)) == ((54_000, 28, 28, 1), 6_000)
    assert np.bincount(data.test.y).tolist() == [1000] * 10


@pytest.mark.parametrize("setting", [{"test": 0.5}, {"missing": "fill"}, {"encoding": "latin-1"}, {"resize": "zoom"}])
def test_no_setting_is_silently_ignored(setting):
    with pytest.raises(BadFormatError, match=next(iter(setting))):
        load_dataset("digits", **setting)


def test_whole_amounts_are_held_out_at_random_and_not_as_classes(tmp_path):
    prices = np.random.default_rng(0).lognormal(6, 2, 3000).astype(int)
    np.savez(tmp_path / "prices.npz", x=np.ones((3000, 2)), y=prices)
    medians = [np.median(split.y) for split in load_dataset(tmp_path / "prices.npz").splits.values()]
    assert medians == pytest.approx([np.median(prices)] * 3, rel=0.25)


def test_whole_targets_are_scaled_as_floats():
    scaling = Preprocessing(targets=Scaling([1.5], [0.5]))
    loader = Loader(Dataset(*[(np.ones((3, 2)), np.array([1, 2, 3]))] * 2, preprocessing=scaling), 3, shuffle=False)
    loader.initialize("numpy")
    loader.run()
    assert loader.target.read().ravel().tolist() == [-1, 1, 3]


def test_a_frame_of_targets_is_matched_by_name():
    x, y = np.ones((4, 1)), pandas.DataFrame({"a": [1.0] * 4, "b": [2.0] * 4})
    assert Dataset((x, y), (x, y[["b", "a"]])).validation.y[0].tolist() == [1, 2]


def test_images_as_bytes_beside_unscaled_ones_are_refused():
    images = np.full((2, 3, 3, 1), 200, np.uint8)
    assert Dataset(images, images / 255).train.x.max() == pytest.approx(200 / 255)
    with pytest.raises(BadFormatError, match=r"validation set's x goes up to 200.*Give all splits the same type"):
        Dataset(images, images.astype(int))
