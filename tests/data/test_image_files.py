"""Folders of images, as users have them."""

import struct
import unicodedata

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from veles_lite import BadFormatError
from veles_lite.automatic import jobs
from veles_lite.automatic.settings import Settings
from veles_lite.data.files import images, pixels
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.units import load_dataset

# Bright on the left, so that any turn shows.
PICTURE = np.tile(np.where(np.arange(24) < 8, 200, 40).astype(np.uint8), (16, 1))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / ".cache"))


def save(path, values=PICTURE, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def classes(folder, **counts):
    for shade, (name, count) in enumerate(counts.items()):
        for number in range(count):
            save(folder / name / f"{number}.png", PICTURE + shade)
    return folder


def by_name(data):
    return {
        name: (split.x[row], None if split.y is None else split.y[row])
        for key, split in data.splits.items()
        for row, name in enumerate(data.names[key])
    }


def test_a_split_is_stratified_and_seeded(tmp_path):
    classes(tmp_path, cat=40, dog=10, owl=1)
    data = load_dataset(tmp_path, validation=0.2)
    assert data.classes == ("cat", "dog", "owl")
    assert [np.bincount(y, minlength=3).tolist() for _, y in data.splits.values()] == [[28, 7, 1], [8, 2, 0], [4, 1, 0]]
    assert all(name.startswith(data.classes[y]) and x.max() == 200 + y for name, (x, y) in by_name(data).items())
    again, other = (load_dataset(tmp_path, validation=0.2, seed=seed).names["test"].tolist() for seed in (0, 1))
    assert data.names["test"].tolist() == again != other


def test_what_systems_leave_behind_is_skipped(tmp_path):
    classes(tmp_path, a=3, b=3)
    for junk in (".DS_Store", "a/._0.png", "a/Thumbs.db", "a/notes.txt", "desktop.ini"):
        (tmp_path / junk).write_bytes(b"junk")
    for hidden in (".ipynb_checkpoints/0.png", "a/.ipynb_checkpoints/0.png", "__MACOSX/a/0.png"):
        save(tmp_path / hidden)
    save(tmp_path / "a/A.JPG")
    save(tmp_path / "b/holiday/0.webp")
    (tmp_path / "empty").mkdir()
    data = load_dataset(tmp_path)
    assert data.classes == ("a", "b")
    assert by_name(data).keys() == {"a/A.JPG", "b/holiday/0.webp", *(f"{c}/{n}.png" for c in "ab" for n in range(3))}


def test_classes_keep_their_numbers_across_splits(tmp_path):
    classes(tmp_path / "Train", a=2, b=2, **{"ç": 2})
    classes(tmp_path / "val", b=1, **{unicodedata.normalize("NFD", "ç"): 1})
    data = load_dataset(tmp_path)
    assert (data.validation.y.tolist(), data.test) == ([1, 2], None)
    classes(tmp_path / "test", d=1)
    with pytest.raises(BadFormatError, match=r"0.png is of the class 'd', which isn't trained"):
        load_dataset(tmp_path)


def test_train_may_be_a_class_and_splits_may_have_longer_names(tmp_path):
    assert load_dataset(classes(tmp_path / "seg_train", bus=3, train=3)).classes == ("bus", "train")
    classes(tmp_path / "seg_test", train=2)
    assert load_dataset(tmp_path).test.y.tolist() == [1, 1]


def turned(path):
    tags = Image.Exif()
    tags[0x0112] = 6
    return save(path, np.rot90(PICTURE), exif=tags)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_photo_is_turned_upright(tmp_path, suffix):
    turned(classes(tmp_path, a=3, b=3) / f"a/turned.{suffix}")
    x, _ = by_name(load_dataset(tmp_path, channels=1))[f"a/turned.{suffix}"]
    assert np.abs(x[..., 0].astype(int) - PICTURE).mean() < 3


def test_all_modes_give_the_same_picture(tmp_path):
    for mode, suffix in [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpg"), ("RGB", "bmp")]:
        save(tmp_path / f"{mode}.{suffix}", mode=mode)
    save(tmp_path / "clear.png", np.dstack([0 * PICTURE, 255 - PICTURE]))
    save(tmp_path / "clear.tif", np.dstack([0 * PICTURE, 255 - PICTURE]))
    save(tmp_path / "wide.tif", PICTURE.astype(np.int32))
    shallow = load_dataset(tmp_path)
    for suffix in ("png", "tif", "pgm"):
        save(tmp_path / f"deep.{suffix}", PICTURE.astype(np.uint16) * 257)
    save(tmp_path / "float.tif", PICTURE / np.float32(255))
    as_bytes = by_name(load_dataset(tmp_path, preprocessing=shallow.preprocessing))
    (tmp_path / "wide.tif").unlink()
    as_floats = by_name(load_dataset(tmp_path))
    assert (len(as_bytes), len(as_floats)) == (13, 12)
    for loaded, white in ((as_bytes, 255), (as_floats, 1)):
        for name, (x, _) in loaded.items():
            assert x.shape == (16, 24, 3)
            assert np.abs(x / white * 255 - PICTURE[..., None]).mean() < 2, name


def test_sizes_and_channels(tmp_path):
    classes(tmp_path, a=3, b=3)
    assert load_dataset(tmp_path).train.x.shape[1:] == (16, 24, 1)
    assert load_dataset(tmp_path, size=(8, 6), channels=3).train.x[0, 0, :, 0].tolist()[0] > 190
    assert (load_dataset(tmp_path, size=16, resize="crop").train.x[0, 0, :, 0] > 120).sum() == 4
    save(tmp_path / "a/tall.png", PICTURE.T)
    assert load_dataset(tmp_path).train.x.shape[1:] == (64, 64, 1)


def test_normalization_is_fitted_on_train_alone(tmp_path):
    classes(tmp_path / "train", a=2, b=2)
    save(tmp_path / "validation/a/white.png", 255 + 0 * PICTURE)
    scaling = load_dataset(tmp_path).preprocessing.inputs
    train = np.array([PICTURE, PICTURE + 1]) / 255
    assert (*scaling.mean, *scaling.deviation) == pytest.approx((train.mean(), train.std()))


def test_decoding_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    load_dataset(classes(tmp_path, a=3, b=3))
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "read_image", lambda path, wanted: pytest.fail("decoded again"))
        load_dataset(tmp_path)
    save(tmp_path / "a/0.png", 0 * PICTURE)
    assert not by_name(load_dataset(tmp_path))["a/0.png"][0].any()
    assert len(list((tmp_path / ".cache/decoded").iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, caplog):
    (classes(tmp_path, a=3, b=3) / ".cache").write_text("")
    assert len(by_name(load_dataset(tmp_path))) == 6
    assert "set VELES_LITE_CACHE" in caplog.text


def truncated(folder):
    path = save(folder / "a/cut.jpg", np.random.default_rng(0).integers(255, size=(99, 99), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncated, "cut.jpg can't be read: image file is truncated"),
        (lambda folder: (folder / "a/page.jpg").write_text("<html>"), "page.jpg is not an image"),
        (lambda folder: (folder / "a/none.png").touch(), "none.png is not an image"),
        (lambda folder: (folder / "a/phone.HEIC").touch(), "phone.HEIC is in a format that can't be read"),
        (lambda folder: save(folder / "a/huge.png", Image.new("1", (9000, 9000))), "huge.png is too large"),
        (lambda folder: save(folder / "a/raw.tif", PICTURE.astype(np.float32)), "values from 40 to 200"),
        (lambda folder: (folder / "a/all").symlink_to(folder), "leads back to a folder that holds it"),
        (lambda folder: save(folder / "loose.png"), "loose.png lies beside the classes' folders"),
        (lambda folder: classes(folder / "train", a=1), "stands beside a train folder"),
    ],
)
def test_a_bad_folder_names_the_file(tmp_path, spoil, message):
    spoil(classes(tmp_path, a=3, b=3))
    with pytest.raises(BadFormatError, match=message):
        load_dataset(tmp_path)


def test_a_folder_one_level_too_high_is_explained(tmp_path):
    classes(tmp_path / "archive", a=3, b=3)
    with pytest.raises(BadFormatError, match=r"Did you mean .*archive"):
        load_dataset(tmp_path)


def with_masks(folder, mask, count=5):
    for number in range(count):
        save(folder / f"images/{number}.jpg")
        save(folder / f"masks/{number}{'_mask' * (number % 2)}.png", mask)
    return folder


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        ((PICTURE > 99).astype(np.uint8), ("0", "1")),
        (PICTURE > 99, ("0", "255")),
        ((PICTURE > 99) * np.uint16(300), ("0", "300")),
        (Image.fromarray((PICTURE > 99)[..., None] * np.uint8([255, 128, 0])).quantize(), ("0", "#ff8000")),
    ],
)
def test_masks_become_class_numbers(tmp_path, mask, names):
    data = load_dataset(with_masks(tmp_path, mask), size=(8, 12))
    assert data.classes == names
    assert np.array_equal(data.train.y[0], PICTURE[::2, ::2] > 99)


def test_a_mask_is_turned_as_its_exif_says(tmp_path):
    (exif := Image.Exif())[274] = 3  # upside down
    for path in [*with_masks(tmp_path, PICTURE).glob("masks/*")]:
        save(path, PICTURE[::-1, ::-1] > 99, exif=exif)
    assert np.array_equal(load_dataset(tmp_path, size=(8, 12)).train.y[0], PICTURE[::2, ::2] > 99)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "masks/0.png").unlink(), "0.jpg has no mask"),
        (lambda folder: save(folder / "masks/9.png"), "9.png has no image"),
        (lambda folder: save(folder / "masks/0.png", PICTURE.T), "is 16×24, but .* is 24×16"),
        (lambda folder: ((folder / "masks/0.png").unlink(), save(folder / "masks/0.jpg")), "Save masks as PNG"),
    ],
)
def test_bad_masks_are_explained(tmp_path, spoil, message):
    spoil(with_masks(tmp_path, PICTURE))
    with pytest.raises(BadFormatError, match=message):
        load_dataset(tmp_path)


def test_dim_images_of_16_bits_keep_their_depth(tmp_path):
    for name, low in (("dim", 20), ("bright", 100)):
        for number in range(5):
            save(tmp_path / name / f"{number}.tif", np.full((8, 8), low + number, np.uint16))
    found = by_name(load_dataset(tmp_path))
    assert [round(65535 * found[name][0].mean()) for name in ("dim/1.tif", "bright/4.tif")] == [21, 104]


def test_masks_and_copies_among_the_samples_are_named(tmp_path):
    classes(tmp_path, cat=6, dog=6)
    save(tmp_path / "cat/0_mask.png", PICTURE // 200)
    save(tmp_path / "dog/copy.png")
    said = " ".join(load_dataset(tmp_path).warnings)
    assert "1 images look like masks of others, such as 0_mask.png" in said
    assert "copies of one in another class" in said


def test_a_side_has_its_limit(tmp_path):
    save(classes(tmp_path, cat=2, dog=2) / "cat/thread.png", np.zeros((1, 70_000), np.uint8))
    with pytest.raises(BadFormatError, match=r"thread.png is too large.*65,535 along a side"):
        load_dataset(tmp_path)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 4096, shape, np.uint16)


def write(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, **options)


@pytest.mark.parametrize(("shape", "axes"), [((5, 8, 9), "ZYX"), ((5, 8, 9), "CYX"), ((3, 2, 8, 9), "ZCYX")])
def test_a_stacks_pages_are_its_channels(tmp_path, shape, axes):
    for number in range(6):
        write(
            tmp_path / "ab"[number % 2] / f"{number}.tif", noise(*shape) + number, imagej=True, metadata={"axes": axes}
        )
    x, _ = by_name(load_dataset(tmp_path))["b/3.tif"]
    np.testing.assert_array_equal(np.rint(x * 65535), np.moveaxis(noise(*shape).reshape(-1, 8, 9), 0, 2) + 3)
    write(tmp_path / "a/short.tif", noise(2, 8, 9))
    with pytest.raises(BadFormatError, match=r"short.tif has 2 planes"):
        load_dataset(tmp_path)


def test_no_depth_is_lost_beside_an_image_of_8_bits(tmp_path):
    for number in range(6):
        write(tmp_path / "ab"[number % 2] / f"{number}.tif", noise(16, 24, 3) + number, photometric="rgb")
    save(tmp_path / "a/shallow.png")
    found = by_name(data := load_dataset(tmp_path))
    np.testing.assert_array_equal(np.rint(found["b/3.tif"][0] * 65535), noise(16, 24, 3) + 3)
    np.testing.assert_array_equal(np.rint(found["a/shallow.png"][0][..., 1] * 255), PICTURE)
    assert "shallow.png" in " ".join(data.warnings)


def test_large_images_with_masks_are_cut_into_crops_and_held_out_whole(tmp_path):
    for number in range(6):
        write(tmp_path / f"images/{number}.tif", image := noise(2, 150, 200 + 30 * number))
        write(tmp_path / f"masks/{number}.tif", (image > 2000) * np.uint16(300))
    data = load_dataset(tmp_path)
    assert data.classes == ("0", "300")
    assert sum(len(x) for x, _ in data.splits.values()) == 2 * 2 * (2 + 2 + 3 + 3 + 3 + 3)
    for x, y in data.splits.values():
        assert x.shape[1:] == (128, 128, 1)
        np.testing.assert_array_equal(np.rint(x[..., 0] * 65535) > 2000, y)
    assert sorted(path.stem for whole in data.whole_images.values() for path in whole.files) == [*"012345"]
    assert load_dataset(tmp_path, size=32).train.x.shape[1:] == (32, 32, 1)


def tagged(folder, labels):
    for number in range(24):
        save(folder / f"pictures/leaf{number}.png", PICTURE + number)
    rows = "".join(f'leaf{number},"{labels[number % len(labels)]}"\n' for number in range(24))
    (folder / "labels.csv").write_text(f"file,kind\n{rows}")
    return folder


def test_a_table_of_stems_names_its_images_and_tags_are_noticed(tmp_path):
    planned = jobs.plan(tagged(tmp_path, ["rust", "scab", "rust scab"]) / "labels.csv", "kind", Settings())
    assert (planned.job, planned.data.classes) == ("images", ("rust", "scab"))
    assert "'rust scab' are learnt as several tags" in " ".join(planned.data.warnings)


@pytest.mark.parametrize(
    "labels",
    [
        ["rust", "leaf spot", "leaf spot|Rust", ""],
        ["rust;", "leaf spot", "rust; leaf spot", " "],
        ["rust", "leaf spot", "rust, leaf spot", ""],
        ["['rust']", "['leaf spot']", "['leaf spot', 'rust']", "[]"],
    ],
)
def test_several_tags_in_a_label_are_several_labels(tmp_path, labels):
    found = by_name(data := load_dataset(tagged(tmp_path, labels), label="kind"))
    assert data.classes == ("leaf spot", "rust")
    assert [found[f"pictures/leaf{n}.png"][1].tolist() for n in range(4)] == [[0, 1], [1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        ["red oak", "white oak", "red pine", "white pine", "red elm", "white elm"],
        ["maple", "red maple", "oak", "sugar maple"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["[0, 5)", "[5, 10)", "[10, 20)"],
    ],
)
def test_names_of_several_words_stay_classes(tmp_path, labels):
    assert sorted(load_dataset(tagged(tmp_path, labels), label="kind").classes) == sorted(labels)


def test_a_photo_with_an_odd_tag_is_turned_too(tmp_path):
    orientation, resolution_as_text = struct.pack("<HHI4s", 274, 3, 1, b"\6"), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + orientation + resolution_as_text + bytes(4)
    save(classes(tmp_path, a=3, b=3) / "a/odd.jpg", np.rot90(PICTURE), exif=exif)
    x, _ = by_name(load_dataset(tmp_path))["a/odd.jpg"]
    assert np.abs(x[..., 0].astype(int) - PICTURE).mean() < 3


def photo(path, rows=300, columns=420, **options):
    colours = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return save(path, Image.fromarray(colours).resize((columns, rows)), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "L"}, {"mode": "CMYK"}, {"progressive": True}, {"subsampling": 0}, {"rows": 1500, "quality": 100}],
)
@pytest.mark.parametrize("orientation", [None, 6])
def test_a_jpeg_that_shrinks_while_it_is_decoded_shows_the_same(tmp_path, options, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation or 1
    path = photo(tmp_path / "a.jpg", **options, **({"exif": tags} if orientation else {}))
    expected = ImageOps.exif_transpose(Image.open(path)).convert("RGB").resize((48, 32))
    quick = pixels.read_image(path, ImageFormat(32, 48, 3, quick_resize=True))
    assert np.abs(quick.astype(int) - expected).mean() < 2


XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


@pytest.mark.parametrize(
    ("options", "spoil"),
    [
        ({"xmp": XMP}, bytes),
        ({"xmp": XMP, "icc_profile": bytes(5000)}, bytes),
        ({"keep_rgb": True}, bytes),
        ({"format": "PNG"}, bytes),
        ({"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (9, 9))]}, bytes),
        ({}, lambda content: content + b"a video"),
        ({}, lambda content: content.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)),
    ],
)
def test_jpegs_as_cameras_and_editors_save_them(tmp_path, options, spoil):
    path = photo(tmp_path / "a.jpg", **options)
    path.write_bytes(spoil(path.read_bytes()))
    quick, slow = (pixels.read_image(path, ImageFormat(32, 32, 3, quick_resize=own)) for own in (True, False))
    assert np.abs(quick.astype(int) - slow).mean() < 2
    assert images.survey([path])[0].rows == (420 if "xmp" in options else 300)


def test_a_format_from_an_earlier_release_gives_the_pixels_that_it_did(tmp_path):
    with Image.open(path := photo(tmp_path / "a.jpg")) as image:
        image.draft(None, (64, 64))
        expected = np.asarray(image.resize((32, 32)))
    assert np.array_equal(pixels.read_image(path, ImageFormat(rows=32, columns=32, channels=3)), expected)


def test_a_truncated_jpeg_is_named(tmp_path):
    for number in range(4):
        path = photo(tmp_path / "ab"[number % 2] / f"{number}.jpg")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(BadFormatError, match=r"3.jpg can't be read: image file is truncated"):
        load_dataset(tmp_path)
