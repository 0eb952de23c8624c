"""`imread` gives a file's own values, however it was saved."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from veles_lite import BadFormatError, imread
from veles_lite.data.files.decoding import InMemory, opened


def noise(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(-30000, 30000, shape).astype(dtype)


def assert_reads(path, values):
    np.testing.assert_array_equal(imread(path), values, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 16)},
        {"compression": "packbits", "byteorder": ">", "metadata": None},
        {"bigtiff": True, "byteorder": ">"},
    ],
)
def test_a_stack_keeps_its_pages_and_type(tmp_path, dtype, options):
    tifffile.imwrite(tmp_path / "a.tif", values := noise(5, 20, 30, dtype=dtype), **options)
    assert_reads(tmp_path / "a.tif", values)


@pytest.mark.parametrize("options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
def test_a_hyperstack_keeps_its_axes(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", values := noise(2, 5, 3, 8, 9), metadata={"axes": "TZCYX"}, **options)
    assert_reads(tmp_path / "a.tif", values)
    with opened(tmp_path / "a.tif") as image:
        assert (image.header().planes, image.header().channels) == (10, 3)


def test_pages_that_were_appended_make_a_stack_without_the_preview(tmp_path):
    for page in (values := noise(3, 8, 9)):
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    tifffile.imwrite(tmp_path / "a.tif", values[0, :3, :3], append=True, subfiletype=1)
    assert_reads(tmp_path / "a.tif", values)
    tifffile.imwrite(tmp_path / "a.tif", values[0, :5], append=True)
    with pytest.raises(BadFormatError, match=r"a.tif .* 8×9 uint16 and of 5×9 uint16"):
        imread(tmp_path / "a.tif")


def test_colours_come_last_and_keep_16_bits(tmp_path):
    values = noise(8, 9, 3)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert_reads(tmp_path / "a.tif", values)
    assert_reads(tmp_path / "a.png", values)


def test_a_palette_is_looked_up_unless_it_only_tints(tmp_path):
    values, palette = noise(8, 9, dtype=np.uint8), noise(3, 256, dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, colormap=palette.astype(np.uint16) * 257)
    tifffile.imwrite(tmp_path / "tinted.tif", values, colormap=palette.astype(np.uint16) * 257, imagej=True)
    tifffile.imwrite(tmp_path / "inverse.tif", 255 - values, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "fax.tif", values < 99, photometric="miniswhite")
    assert_reads(tmp_path / "a.tif", palette.T[values])
    assert_reads(tmp_path / "tinted.tif", values)
    assert_reads(tmp_path / "inverse.tif", values)
    assert_reads(tmp_path / "fax.tif", values >= 99)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_an_image_is_upright(tmp_path, orientation, suffix):
    image = Image.fromarray(noise(8, 9, 3, dtype=np.uint8))
    image.getexif()[274] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    assert_reads(tmp_path / f"a.{suffix}", np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", "raw"), ("YCbCr", "jpeg"), ("RGB", "jpeg"), ("1", "group4")]
)
def test_a_scanners_file_gives_its_colours(tmp_path, mode, compression):
    Image.new("RGB", (32, 16), "white" if mode == "1" else "teal").convert(mode).save(
        tmp_path / "a.tif", compression=compression
    )
    np.testing.assert_allclose(
        imread(tmp_path / "a.tif")[8, 8], 1 if mode == "1" else [0, 128, 128], atol=2 * (mode != "1")
    )


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"compression": "lzw", "metadata": None}])
@pytest.mark.parametrize("share", [0.001, 0.3, 0.8])
def test_a_file_that_breaks_off_is_refused(tmp_path, options, share):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(6, 40, 40), **options)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(BadFormatError, match=r"a\.tif can't be read"):
        imread(path)


@pytest.mark.parametrize("tags", [("ImageWidth", "ImageLength"), ("TileWidth", "TileLength")])
def test_a_bomb_is_refused_by_its_header(tmp_path, tags):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(16, 16), compression="zlib", tile=(16, 16), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in tags:
            file.pages[0].tags[name].overwrite(60000)
    for given in (path, InMemory("a.tif", path.read_bytes())):
        with pytest.raises(BadFormatError, match="too large"), opened(given):
            pass


def test_a_description_asks_for_no_memory_and_no_other_file(tmp_path):
    tifffile.imwrite(tmp_path / "other.tif", noise(8, 9) + 1)
    sizes = 'DimensionOrder="XYZCT" SizeX="9" SizeY="8" SizeZ="{}" SizeC="1" SizeT="1"'
    pixels = "<OME><Image><Pixels " + sizes + ">{}</Pixels></Image></OME>"
    other = '<TiffData><UUID FileName="other.tif">urn:uuid:1</UUID></TiffData>'
    tifffile.imwrite(tmp_path / "a.tif", noise(8, 9), description=pixels.format(1, other), metadata=None)
    assert_reads(tmp_path / "a.tif", noise(8, 9))
    for planes, message in ((10**10, "more than 4,194,304 planes"), (3, "pages are missing")):
        tifffile.imwrite(
            tmp_path / "a.tif", noise(8, 9), description=pixels.format(planes, "<TiffData/>"), metadata=None
        )
        with pytest.raises(BadFormatError, match=message):
            imread(tmp_path / "a.tif")


def test_bytes_that_ask_for_endless_work_are_refused(tmp_path):
    tifffile.imwrite(pages := tmp_path / "pages.tif", noise(1100, 2, 2), photometric="minisblack")
    tifffile.imwrite(strips := tmp_path / "strips.tif", noise(500, 9), compression="zlib", rowsperstrip=1)
    with tifffile.TiffFile(strips, mode="r+") as file:
        file.pages[0].tags["StripByteCounts"].overwrite([9000] * 500)
    for path, message in ((pages, "more than 1,024 pages"), (strips, "strips are larger")):
        with pytest.raises(BadFormatError, match=message), opened(InMemory("a", path.read_bytes())):
            pass
    assert imread(pages).shape == (1100, 2, 2)
