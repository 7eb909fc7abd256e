"""An image file to upright RGB pixels, scaled down if it is far larger than any model takes."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from ..errors import InvalidRequest
from ..limits import Limits

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# This is JPEG's own limit. Pillow's memory grows with the longer side, whatever the area.
MAX_SIDE = 65_535
STRIP_PIXELS = 1 << 22
LANCZOS_RADIUS = 3
WHITE_LEVELS = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
"""What stands for white in files of 32-bit numbers, which do not say."""
UNSIGNED = (1,)

# Pillow warns from its limit to twice that, where we refuse.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(file: io.BytesIO, limits: Limits) -> Image.Image:
    """Reads the header, and refuses an image that is over a limit."""
    # Merely opening a GIF can fill a canvas, which only Pillow's own guard comes before.
    Image.MAX_IMAGE_PIXELS = limit = limits.max_image_pixels
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise InvalidRequest(
            f"it is over the limit of {limit} pixels; send less, or raise max_image_pixels"
        ) from None
    limits.check("max_image_pixels", image.width * image.height, "pixels")
    if max(image.size) > MAX_SIDE:
        raise InvalidRequest(f"it has a side of over {MAX_SIDE} pixels; crop it or scale it down")
    return image


def read_pixels(image: Image.Image, max_pixels: int) -> np.ndarray:
    image.load()
    if image.mode in ("I", "F"):
        original, image = image, _from_32_bits(image)
        original.close()
    size = scaled_size(image.width, image.height, max_pixels)
    if size != image.size:
        original, image = image, _scale_down(image, size)
        with contextlib.suppress(Exception):
            orientation = ExifTags.Base.Orientation
            image.getexif()[orientation] = original.getexif()[orientation]
        original.close()
    with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse a photo.
        ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(_to_rgb(image))


def scaled_size(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _scale_down(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Strip by strip, since each conversion of the whole image would be another copy of it."""
    result = Image.new("RGB", size)
    ratio = image.height / size[1]
    margin = LANCZOS_RADIUS * ratio + 1
    num_rows = max(1, int(STRIP_PIXELS / image.width / ratio))
    for row in range(0, size[1], num_rows):
        end = min(row + num_rows, size[1])
        top = max(0, int(row * ratio - margin))
        bottom = min(image.height, int(end * ratio + margin))
        strip = _to_rgb(image.crop((0, top, image.width, bottom)))
        box = (0, row * ratio - top, image.width, min(end * ratio, bottom) - top)
        result.paste(strip.resize((size[0], end - row), Image.Resampling.LANCZOS, box), (0, row))  # pyright: ignore[reportUnknownMemberType]
    return result


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, not scale it."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)


def _from_32_bits(image: Image.Image) -> Image.Image:
    """Grey on the usual scale that the numbers fill, or else stretched over their own range."""
    low, high = math.inf, -math.inf
    for strip in _strips(image):
        finite = strip[np.isfinite(strip)]
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    white = next((level for level in WHITE_LEVELS if level >= high), math.inf)
    if low >= 0 and white <= 8 * high:
        low, high = 0, white
    elif not low < high:
        low, high = 0, 1
    scaled = (np.nan_to_num(strip, nan=low).clip(low, high) - low for strip in _strips(image))
    grey = [(strip * (255 / (high - low))).round().astype(np.uint8) for strip in scaled]
    return Image.fromarray(np.concatenate(grey))


def _strips(image: Image.Image) -> Iterator[NDArray[np.float64]]:
    tags: Mapping[int, object] = getattr(image, "tag_v2", {})
    # Pillow reads unsigned numbers as signed ones.
    is_unsigned = image.mode == "I" and tags.get(TiffImagePlugin.SAMPLEFORMAT, UNSIGNED) == UNSIGNED
    num_rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, num_rows):
        levels = np.asarray(image.crop((0, top, image.width, min(top + num_rows, image.height))))
        yield (levels.view(np.uint32) if is_unsigned else levels).astype(np.float64)
