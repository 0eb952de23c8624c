"""numpy's files, and data that stays on disk or doesn't fit the device."""

from dataclasses import replace

import numpy as np
import pytest

from tests.data.test_image_files import PICTURE, classes, with_masks
from tests.data.test_table_files import CLEAN, ENCODED, in_file_order, load
from tests.units.training.test_training import DATA, X, Y, losses, small_cnn
from veles_lite import BadFormatError
from veles_lite.data import rows
from veles_lite.testing import assert_close
from veles_lite.units import Conv, Dataset, SoftmaxCrossEntropy, Training, load_dataset
from veles_lite.units.loading import streaming

BYTES = (255 * X[..., 0]).astype(np.uint8)


@pytest.fixture(params=["in memory", "on disk"])
def memory(request, monkeypatch, tmp_path):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / ".cache"))
    if request.param == "on disk":
        monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(rows, "_CHUNK_VALUES", 10)
    return rows.Rows if request.param == "on disk" else np.ndarray


@pytest.mark.parametrize(
    ("arrays", "settings"),
    [
        ({"x": X, "y": Y}, {}),
        ({"arr_0": X.astype(">f8"), "arr_1": Y.astype(np.uint8)}, {}),
        ({"images": np.asfortranarray(X), "digit": Y, "other": X}, {"label": "digit"}),
        ({"features": X, "labels": Y.astype(str)}, {}),
    ],
)
def test_an_archive_without_splits(tmp_path, memory, arrays, settings):
    np.savez_compressed(tmp_path / "all.npz", **arrays)
    data = load_dataset(tmp_path / "all.npz", **settings)
    assert isinstance(data.train.x, memory)
    assert [len(x) for x, _ in data.splits.values()] == [56, 7, 7]
    x, y = in_file_order(data)
    assert np.array_equal(x, X)
    assert np.array_equal(y, Y)


def test_an_archive_with_splits_of_grey_images(tmp_path, memory):
    np.savez(tmp_path / "mnist.npz", X_train=BYTES, y_train=Y, test_images=BYTES[:4], test_labels=Y[:4])
    assert np.array_equal(load_dataset(tmp_path / "mnist.npz").test.x, BYTES[:4, ..., None])
    assert load_dataset(tmp_path / "mnist.npz", size=12, channels=3).test.x.shape == (4, 12, 12, 3)


def test_one_file_for_x_and_one_for_y(tmp_path, memory):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    assert load_dataset(tmp_path / "x.npy").train.y is None
    assert np.array_equal(in_file_order(load_dataset(tmp_path / "x.npy", label=str(tmp_path / "y.npy")))[1], Y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "holds a, b. Name them x and y"),
        ({"x": X, "y": Y[1:]}, "70 samples, but 69 targets"),
        ({"x": X, "y": np.array([{}] * 70)}, "Python objects"),
        ({"x": np.where(np.arange(70) == 50, np.nan, 0)[:, None], "y": Y}, "holds nan in sample"),
        ({"x_train": X, "y_train": Y.astype(str), "x_test": X[:1], "y_test": ["ten"]}, "the class 'ten'"),
    ],
)
def test_a_bad_archive_is_explained(tmp_path, memory, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(BadFormatError, match=message):
        load_dataset(tmp_path / "bad.npz")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_truncated_file_is_named(tmp_path, save):
    save(tmp_path / "cut", X)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(BadFormatError, match=r"cut\.np. can't be read"):
        load_dataset(path)


def test_evaluation_pairs_labels_and_classes_as_training_did(tmp_path):
    kinds = Y % 3 + 1
    np.savez(tmp_path / "numbers.npz", x=BYTES, y=0 * Y, kind=kinds)
    np.savez(tmp_path / "names.npz", x=BYTES, y=0 * Y, kind=kinds.astype(str))
    for trained_on in ("numbers.npz", "names.npz"):
        training = small_cnn(load_dataset(tmp_path / trained_on, label="kind"), epochs=1)
        training.fit("numpy")
        expected = training.evaluate((BYTES, kinds - (trained_on == "names.npz"))).loss
        assert [training.evaluate(tmp_path / name, split="all").loss for name in ("numbers.npz", "names.npz")] == [
            expected
        ] * 2


def test_tables_images_and_masks(tmp_path, memory):
    table, pictures = load(tmp_path, CLEAN), load_dataset(classes(tmp_path / "pictures", a=3, b=3))
    masks = load_dataset(with_masks(tmp_path / "masked", PICTURE))
    assert all(isinstance(values, memory) for values in (table.train.x, pictures.train.x, masks.train.y))
    assert_close(in_file_order(table)[0], ENCODED)
    assert np.array_equal(np.asarray(masks.train.y)[0], PICTURE > 99)


def test_streaming_from_disk_gives_the_same_bits(device, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", BYTES[..., None])

    def run():
        training = small_cnn(Dataset((np.load(tmp_path / "x.npy", mmap_mode="r"), Y), normalize=True))
        return losses(training.fit(device)), training.loader.streamed

    expected, streamed = run()
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 300)
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 3 * 8 * 65 * 4)
    assert not streamed
    assert run() == (expected, True)


def test_data_too_large_for_the_device_is_streamed(cpu, monkeypatch):
    expected = losses(small_cnn().fit(cpu))
    monkeypatch.setattr(cpu, "target", replace(cpu.target, largest_buffer=DATA.train.x.nbytes - 1))
    training = small_cnn()
    assert losses(training.fit(cpu)) == expected
    assert training.loader.streamed


def test_masks_of_bytes_are_not_taken_for_pictures():
    assert Dataset((X, (X > 0.5).astype(np.uint8))).train.y.dtype == np.int32
    with pytest.raises(BadFormatError, match=r"Pass y\[..., 0\]"):
        Training(Dataset((X, BYTES[..., None])), [Conv(256, 1)], SoftmaxCrossEntropy()).initialize("numpy")
