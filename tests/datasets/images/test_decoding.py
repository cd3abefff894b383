import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from datamod.datasets.images import decoding, quick_jpeg
from datamod.datasets.images.decoding import BadImage, decode, read_size

ROWS, COLUMNS = np.mgrid[:24, :40]
COLOUR = np.dstack([ROWS * 10, COLUMNS * 6, ROWS * 3 + COLUMNS * 4]).astype(np.uint8)
GREY = COLOUR[..., 2]


def gap(path, expected, size=None):
    found = decode(path, 3, size)
    assert found.dtype == np.uint8 and found.flags.c_contiguous and found.flags.writeable
    assert found.shape == (3, *np.shape(expected)[:2])
    return np.abs(found.transpose(1, 2, 0).astype(int) - np.atleast_3d(expected)).max()


@pytest.mark.parametrize(
    ("name", "mode", "allowed"),
    [
        *[(f"a.{kind}", "RGB", 0) for kind in ("png", "bmp", "tif", "ppm", "tga")],
        *[("a.png", mode, 0) for mode in ("1", "L", "LA", "P", "RGBA")],
        ("a.gif", "P", 0),
        ("a.tif", "CMYK", 0),
        ("a.jpg", "CMYK", 8),
        ("a.jpg", "L", 8),
        ("a.webp", "RGB", 20),
    ],
)
def test_formats_and_modes(name, mode, allowed):
    image = Image.fromarray(COLOUR).convert(mode)
    image.save(name, **({"quality": 95} if allowed else {}))
    assert gap(name, image.convert("RGB")) <= allowed
    assert decode(name, 1, None).shape == (1, 24, 40)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.int32) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY / np.float32(255)),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_deep_images_are_scaled_not_clipped(name, values):
    Image.fromarray(values).save(name)
    assert gap(name, GREY) == 0


@pytest.mark.parametrize("value", [-0.5, 1.2, 300])
def test_floats_on_an_unknown_scale_are_refused(value):
    Image.new("F", (4, 4), value).save("a.tif")
    with pytest.raises(BadImage, match=r"a\.tif: its values run from"):
        decode("a.tif", 3, None)


def test_transparent_pixels_are_white():
    Image.new("RGBA", (2, 2), (0, 0, 0, 51)).save("alpha.png")
    assert gap("alpha.png", np.full((2, 2), 204)) == 0
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([0, 0, 0, 9, 9, 9])
    for name in ("a.png", "a.gif"):
        palette.save(name, transparency=0)
        assert gap(name, [[255, 9]]) == 0


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.tif"])
def test_an_animation_gives_its_first_frame(name):
    first, second = Image.new("L", (4, 4), 10), Image.new("L", (4, 4), 200)
    first.save(name, save_all=True, append_images=[second])
    assert gap(name, first) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_rotation(name, orientation):
    image = Image.fromarray(COLOUR)
    image.getexif()[0x0112] = orientation
    image.save(name, exif=image.getexif())
    upright = ImageOps.exif_transpose(image)
    assert gap(name, upright) <= 20
    assert read_size(name) == upright.size[::-1]


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_broken_exif_is_passed_over():
    Image.fromarray(COLOUR).save("a.png", exif=b"Exif\0\0nonsense")
    assert gap("a.png", COLOUR) == 0


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_smaller(orientation):
    image = Image.fromarray(COLOUR).resize((1001, 603), Image.BILINEAR)
    image.getexif()[0x0112] = orientation
    image.save("a.jpg", quality=95, exif=image.getexif())
    expected = ImageOps.fit(ImageOps.exif_transpose(image), (60, 100), Image.BILINEAR)
    assert gap("a.jpg", expected, (100, 60)) <= 6


@given(*[st.integers(1, 60)] * 4)
def test_any_size_becomes_any_other(height, width, rows, columns):
    Image.new("RGB", (width, height), (5, 99, 250)).save("a.png")
    assert gap("a.png", np.full((rows, columns, 3), (5, 99, 250)), (rows, columns)) == 0


@given(st.sampled_from(["a.jpg", "a.png", "a.gif", "a.webp", "a.bmp"]), st.floats(0, 0.7))
def test_a_file_that_is_cut_short_is_named(name, share):
    Image.fromarray(COLOUR).save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(BadImage, match=name):
        decode(name, 3, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n%%EndComments\n", "none of JPEG"),
    ],
)
def test_other_files_under_an_images_name(content, cause, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("started a program"))
    Path("a.jpg").write_bytes(content)
    with pytest.raises(BadImage, match=cause):
        decode("a.jpg", 3, None)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_the_pixel_limit_is_taken_from_the_header(side):
    Image.new("L", (1, 1)).save("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("a.png").write_bytes(data)
    with pytest.raises(BadImage, match="limit of 150,000,000 pixels"):
        decode("a.png", 3, None)


def by_both_decoders(path):
    """What the extra `jpeg` gives, and what Pillow gives."""
    return decode(path, 3, None, any_layout=True), decode(path, 3, None)


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from(["RGB", "L"]),
    st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
    st.integers(5, 100),
    st.booleans(),
)
def test_the_quick_decoder_gives_pillows_pixels(height, width, mode, chroma, quality, progressive):
    noise = np.random.default_rng(quality).integers(256, size=(height, width, 3), dtype=np.uint8)
    image = Image.fromarray(noise).convert(mode)
    image.save("a.jpg", quality=quality, subsampling=chroma, progressive=progressive)
    quick = quick_jpeg.decode(quick_jpeg.read("a.jpg", 10**6))
    assert quick.flags.writeable
    assert np.array_equal(quick, decode("a.jpg", 3, None))


@pytest.mark.parametrize("orientation", range(10))
def test_the_quick_decoder_obeys_exif(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(COLOUR).save("a.jpg", exif=exif)
    assert np.array_equal(*by_both_decoders("a.jpg"))


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("RGB", {"format": "JPEG", "xmp": b'<x tiff:Orientation="6"/>'}),
        ("RGB", {"format": "JPEG", "keep_rgb": True}),
        ("RGB", {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("CMYK", {"format": "JPEG"}),
        ("RGBA", {"format": "PNG"}),
    ],
)
def test_unusual_files_come_out_alike_with_the_quick_decoder(mode, settings):
    Image.fromarray(COLOUR).convert(mode).save("a.jpg", **settings)
    assert np.array_equal(*by_both_decoders("a.jpg"))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9])
def test_the_quick_decoder_hides_no_damage(share):
    Image.fromarray(COLOUR).save("a.jpg", quality=100)
    whole = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(whole[: int(len(whole) * share)])
    for name in ("a.jpg", "missing.jpg"):
        with pytest.raises(BadImage, match=name):
            decode(name, 3, None, any_layout=True)


def test_the_quick_decoder_keeps_the_pixel_limit(monkeypatch):
    Image.fromarray(COLOUR).save("a.jpg")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    with pytest.raises(BadImage, match="past the limit of 100 pixels"):
        decode("a.jpg", 3, None, any_layout=True)


def test_without_the_extra_pillow_decodes(monkeypatch):
    Image.fromarray(COLOUR).save("a.jpg")
    monkeypatch.setattr(quick_jpeg, "simplejpeg", None)
    assert np.array_equal(*by_both_decoders("a.jpg"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGBA", "CMYK", "RGB"])
def test_a_turned_tiff_is_upright_in_any_mode(mode, orientation):
    is_deep = mode == "I;16"
    image = (
        Image.fromarray(GREY * np.uint16(257)) if is_deep else Image.fromarray(GREY).convert(mode)
    )
    image.save("a.tif", tiffinfo={274: orientation})
    turned = GREY.T if orientation > 4 else GREY
    rows, columns = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    assert gap("a.tif", turned[::rows, ::columns]) == 0
    assert read_size("a.tif") == turned.shape


def test_a_tiff_may_be_turned_by_its_xmp():
    Image.fromarray(GREY).save("a.tif", tiffinfo={700: b'<x tiff:Orientation="6"/>'})
    assert gap("a.tif", np.rot90(GREY, -1)) == 0 and read_size("a.tif") == (40, 24)


def add_png_chunk(path, kind, content, place):
    chunk = struct.pack(">I", len(content)) + kind + content
    chunk += struct.pack(">I", zlib.crc32(kind + content))
    whole = Path(path).read_bytes()
    Path(path).write_bytes(whole[:place] + chunk + whole[place:])


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (b"iCCP", b"profile\0\0"),
        (b"zTXt", b"Comment\0\0"),
        (b"zTXt", b"Raw profile type exif\0\0"),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0"),
    ],
)
def test_a_png_with_large_metadata_gives_its_pixels(kind, start, place):
    Image.fromarray(COLOUR).save("a.png")
    add_png_chunk("a.png", kind, start + zlib.compress(b"x" * 3_000_000), place)
    assert gap("a.png", COLOUR) == 0 and read_size("a.png") == (24, 40)


@pytest.mark.parametrize(("flag", "pack"), [(b"\0", bytes), (b"\1", zlib.compress)])
def test_a_png_keeps_the_metadata_that_turns_it(flag, pack):
    Image.fromarray(COLOUR).save("a.png", icc_profile=bytes(3_000_000))
    xmp = f'<x tiff:Orientation="6">{np.random.default_rng(0).bytes(3000).hex()}</x>'
    content = b"XML:com.adobe.xmp\0" + flag + b"\0\0\0" + pack(xmp.encode())
    add_png_chunk("a.png", b"iTXt", content, 33)
    assert gap("a.png", np.rot90(COLOUR, -1)) == 0
