import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from enginebay.common.errors import InvalidRequest
from enginebay.common.limits import Limits
from enginebay.common.media.decode import decode_media
from enginebay.common.media.images import FORMATS
from enginebay.common.media.inline import InlineMedia
from tests.common.media.support import decode, image_file

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
ORIENTATION = 0x0112
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8))


def pixels(data, **limits):
    return decode("image", data, **limits).data.to_numpy()


def solid(mode, colour):
    return Image.new(mode, (16, 8), colour)


def palette():
    image = solid("P", 1)
    image.putpalette([*RED, *BLUE])
    return image


def grey16(level, order="<"):
    return Image.fromarray(np.full((8, 16), level, f"{order}u2"))


COLOURS = {
    "transparent": (solid("RGBA", (0, 0, 0, 0)), "PNG", {}, WHITE),
    "half transparent": (solid("RGBA", (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
    "transparent webp": (solid("RGBA", (0, 0, 0, 0)), "WEBP", {}, WHITE),
    "grey with alpha": (solid("LA", (0, 0)), "PNG", {}, WHITE),
    "colour key": (solid("RGB", RED), "PNG", {"transparency": RED}, WHITE),
    "palette": (palette(), "PNG", {}, BLUE),
    "palette key": (palette(), "GIF", {"transparency": 1}, WHITE),
    "palette alpha": (palette(), "PNG", {"transparency": b"\xff\x80"}, (127, 127, 255)),
    "1 bit": (solid("1", 1), "PNG", {}, WHITE),
    "16 bits": (grey16(0x4000), "PNG", {}, (64, 64, 64)),
    "16 bits, big-endian": (grey16(0x4000, ">"), "TIFF", {}, (64, 64, 64)),
    "16 bits with a key": (grey16(0x4000), "PNG", {"transparency": 0x4000}, WHITE),
    "cmyk jpeg": (solid("CMYK", (0, 255, 255, 0)), "JPEG", {}, RED),
    "cmyk tiff": (solid("CMYK", (0, 255, 255, 0)), "TIFF", {}, RED),
    "animated": (solid("RGB", RED), "GIF", {"append_images": [solid("RGB", BLUE)]}, RED),
    "phone stereo pair": (solid("RGB", RED), "MPO", {"append_images": [solid("RGB", BLUE)]}, RED),
    **{format: (solid("RGB", BLUE), format, {}, BLUE) for format in FORMATS},
}


@pytest.mark.parametrize("case", COLOURS)
def test_every_kind_of_image_becomes_rgb_on_white(case):
    image, format, options, colour = COLOURS[case]
    found = pixels(image_file(image, format, **options))
    np.testing.assert_allclose(found, np.broadcast_to(colour, (8, 16, 3)), atol=3)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("i4", 0, white) for white in (255, 4095, 65535, 2**31 - 1)),
        *(("f4", 0, white) for white in (1, 255, 1e-3, 1e12)),
        *(("i4", -1024, 3071), ("f4", -1, 1), ("u4", 0, 2**32 - 1)),
    ],
)
def test_a_tiff_of_32_bits_is_its_picture(dtype, black, white):
    grey = np.arange(256).reshape(16, 16)
    levels = (black + grey / 255 * (white - black)).astype(dtype)
    data = image_file(Image.fromarray(levels), "TIFF")
    if dtype == "u4":  # Pillow writes the tag SampleFormat as signed.
        data = data.replace(*(struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1)))
    np.testing.assert_allclose(pixels(data)[..., 0], grey, atol=1)


def test_floats_keep_their_brightness_beside_missing_values():
    levels = np.array([[np.nan, 0.25, 0.5, np.inf]], np.float32)
    assert pixels(image_file(Image.fromarray(levels), "TIFF"))[0, :, 0].tolist() == [
        0,
        64,
        128,
        255,
    ]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:8, :16] = 255
    turned = stored.transpose(1, 0, 2)
    upright = [
        *(stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]),
        *(turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]),
    ][orientation - 1]
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    found = pixels(image_file(Image.fromarray(stored), format, exif=exif))
    assert np.array_equal(found > 127, upright > 127)


def test_a_photo_with_odd_metadata_is_still_turned():
    # The resolution is text here, which Pillow reads but cannot write back.
    entries = struct.pack("<HHII", ORIENTATION, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"hi")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert pixels(image_file(solid("RGB", RED), "JPEG", exif=exif, dpi=(1, 1))).shape == (16, 8, 3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: f"data:image/jpeg;base64,{text}",
        lambda text: f" DATA:application/octet-stream;name=x;BASE64,{text}",
        lambda text: text.rstrip("=").replace("+", "-").replace("/", "_"),
        lambda text: "\r\n".join(text[i : i + 76] for i in range(0, len(text), 76)) + "\n",
    ],
    ids=["wrong type", "parameters", "url-safe", "wrapped"],
)
def test_the_wrapping_changes_neither_pixels_nor_digest(wrap):
    data = image_file(NOISE)
    media = decode("image", wrap(base64.b64encode(data).decode()))
    assert np.array_equal(media.data.to_numpy(), NOISE)
    assert media.digest == decode("image", data).digest
    assert media.digest != decode("image", image_file(NOISE.rotate(180))).digest


def test_paths_and_urls_are_not_read(tmp_path):
    path = tmp_path / "picture"
    path.write_bytes(image_file(NOISE))
    for text in (str(path), path.as_uri(), "data:image/png,abc", "é", ""):
        with pytest.raises(InvalidRequest, match=r"Item\[3\].*(path|URL)"):
            decode("image", text)


def png_claiming(side):
    data = image_file(NOISE)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def gif_claiming(side):
    """A small screen whose first frame is huge, and asks to be cleared afterwards."""
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + bytes(6)
    frame = b"," + struct.pack("<HHHHB", 0, 0, side, side, 0) + b"\2\2\x44\1\0;"
    return screen + b"!\xf9\4\x08\0\0\0\0" + frame


@pytest.mark.parametrize("bomb", [png_claiming(8001), png_claiming(10**6), gif_claiming(65535)])
def test_a_pixel_bomb_is_refused_before_anything_is_allocated(bomb, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("allocated"))
    with pytest.raises(InvalidRequest, match=r"Item\[3\].*max_image_pixels"):
        pixels(bomb)


def test_the_pixel_limit_is_exact():
    assert pixels(image_file(NOISE), max_image_pixels=32 * 48).shape == (32, 48, 3)
    with pytest.raises(InvalidRequest, match="max_image_pixels"):
        pixels(image_file(NOISE), max_image_pixels=32 * 48 - 1)


def test_a_requests_items_share_one_budget():
    items = [InlineMedia("image", image_file(NOISE), f"Images[{i}]") for i in range(3)]
    with pytest.raises(InvalidRequest, match=r"Images\[2\].*max_media_bytes"):
        decode_media(items, Limits(max_media_bytes=2 * 32 * 48 * 3))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_is_refused_by_name_or_read(format):
    data, chance = image_file(NOISE, format), random.Random(0)
    with pytest.raises(InvalidRequest, match=r"Item\[3\] cannot be decoded"):
        pixels(data[: len(data) // 2])
    for _ in range(30):
        damaged = bytearray(data)
        damaged[chance.randrange(120)] = chance.randrange(256)
        try:
            assert pixels(bytes(damaged), max_image_pixels=10**5).shape[2] == 3
        except InvalidRequest as error:
            assert str(error).startswith("Item[3]")


def test_formats_that_run_other_programs_are_not_opened():
    with pytest.raises(InvalidRequest, match="cannot be decoded as an image"):
        pixels(image_file(NOISE, "EPS"))
