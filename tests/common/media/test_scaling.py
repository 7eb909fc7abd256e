"""Media far larger than any model takes are scaled down, and their cost is known beforehand."""

import numpy as np
import pytest
from PIL import Image

from enginebay.common.errors import InvalidRequest
from enginebay.common.limits import Limits
from enginebay.common.media import images
from enginebay.common.media.decode import decode_media, estimate_cost
from enginebay.common.media.inline import InlineMedia
from tests.common.media.support import audio_file, decode, image_file, video_file

NOISE = np.random.default_rng(0).integers(0, 256, (300, 200, 4), np.uint8)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_strips_give_what_scaling_the_whole_image_gives(mode, monkeypatch):
    monkeypatch.setattr(images, "STRIP_PIXELS", 5000)
    file = image_file(Image.fromarray(NOISE).convert(mode))
    whole = Image.fromarray(decode("image", file).data.to_numpy())
    scaled = decode("image", file, max_kept_pixels=3 * 9600).data.to_numpy()
    expected = np.asarray(whole.resize((80, 120), Image.Resampling.LANCZOS))
    assert np.abs(scaled.astype(int) - expected).max() <= 1


def test_a_scaled_photo_is_still_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = image_file(Image.new("RGB", (200, 100)), "JPEG", exif=exif)
    assert decode("image", file, max_kept_pixels=3 * 5000).data.shape == (100, 50, 3)


def test_small_images_stay_whole_and_large_ones_share_the_rest():
    files = [image_file(Image.new("RGB", (side, side))) for side in (10, 100, 100, 200, 200)]
    items = [InlineMedia("image", file, "Item") for file in files]
    limits = Limits(max_kept_pixels=100 + 4 * 2500)
    media = list(decode_media(items, limits).values())
    assert [item.data.shape[0] for item in media] == [10, 50, 50, 50, 50]
    assert estimate_cost(items, limits).decoded == sum(len(item.data.data) for item in media)
    assert media[1].digest != decode_media(items, Limits())[1].digest


def test_a_videos_frames_share_the_pixels():
    file = video_file([np.zeros((64, 96, 3), np.uint8)] * 4, rate=2)
    assert decode("video", file, max_kept_pixels=4 * 32 * 48).data.shape == (4, 32, 48, 3)


def test_a_sliver_and_long_audio_are_refused():
    with pytest.raises(InvalidRequest, match="65535"):
        decode("image", image_file(Image.new("L", (1, 70_000))))
    with pytest.raises(InvalidRequest, match="max_audio_seconds"):
        decode("audio", audio_file(np.zeros((1, 24_000)), 8000), max_audio_seconds=1)
