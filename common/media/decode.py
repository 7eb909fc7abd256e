"""Decodes inline media. The format is sniffed, and nothing is ever read from a path or URL."""

import base64
import hashlib
import io
import re
from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import UnidentifiedImageError

from ..engine import Media
from ..engine.tensor import Tensor
from ..errors import InvalidRequest
from ..lanes import check_cancelled
from ..limits import Limits
from . import images
from .inline import InlineMedia

if TYPE_CHECKING:
    from av.container import InputContainer

AUDIO_RATE = 16_000
VIDEO_RATE = 2.0
IMAGE_SHARE = 3
"""One image keeps at most a third of `max_kept_pixels`, as models copy it several times over."""
# Playlist formats, which FFmpeg would also sniff, can point at files and URLs.
CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,wav,mp3,flac,aac,aiff",
    "protocol_whitelist": "none",
}
DATA_URI = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
URL_SAFE_AND_BLANKS = str.maketrans("-_", "+/", " \t\r\n")


@dataclass(frozen=True, slots=True)
class MediaCost:
    """Upper bounds in bytes, known before anything is decoded."""

    decoded: int
    decoding: int
    """What the decoder needs besides, for one item at a time."""


def decode_media(items: Collection[InlineMedia], limits: Limits) -> dict[int, Media]:
    """By index. A tool's item that is damaged or over a limit is left out, the oldest first."""
    sizes = [_count_pixels(item, limits) for item in items] if len(items) > 1 else []
    decoder = MediaDecoder(limits, _pixels_for_each(sizes, limits.max_kept_pixels))
    decoded = {i: decoder.decode(item) for i, item in enumerate(items) if not item.is_result}
    for index, item in reversed(list(enumerate(items))):
        if item.is_result:
            with suppress(InvalidRequest):
                decoded[index] = decoder.decode(item)
    return dict(sorted(decoded.items()))


def estimate_cost(items: Collection[InlineMedia], limits: Limits) -> MediaCost:
    sizes = [_count_pixels(item, limits) for item in items]
    each = _pixels_for_each(sizes, limits.max_kept_pixels)
    most = {"image": min(each, limits.max_kept_pixels // IMAGE_SHARE), "video": each, "audio": 0}
    decoded = 3 * sum(min(n, most[item.modality]) for item, n in zip(items, sizes, strict=True))
    if any(item.modality == "audio" for item in items):
        decoded += limits.max_audio_seconds * AUDIO_RATE * np.float32().itemsize
    # Pillow holds four bytes for a pixel, and some of its decoders hold a second copy.
    return MediaCost(decoded, decoding=8 * max(sizes))


def _count_pixels(item: InlineMedia, limits: Limits) -> int:
    """A video counts as all that a request may keep, since its header does not tell its length."""
    if item.modality != "image":
        return limits.max_kept_pixels if item.modality == "video" else 0
    try:
        data = media_bytes(item)
        with _naming(item), images.open_image(io.BytesIO(data), limits) as image:
            return image.width * image.height
    except InvalidRequest:
        if item.is_result:
            return 0
        raise


def _pixels_for_each(sizes: list[int], total: int) -> int:
    """The most pixels that an item may keep: small ones stay whole, and the rest share equally."""
    for num_left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * num_left > total:
            return total // num_left
        if num_left > 1:
            total -= size
    return total


@contextmanager
def _naming(item: InlineMedia) -> Generator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{item.label}: {error}") from None
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"{item.label} cannot be decoded as an image; send the content of a file "
            f"({', '.join(images.FORMATS)}), not a path or URL"
        ) from None
    except Exception as error:  # Decoders raise every kind of exception on damaged input.
        raise InvalidRequest(
            f"{item.label} cannot be decoded as {item.modality}: {error}"
        ) from None


def media_bytes(item: InlineMedia) -> bytes:
    """The file that the item holds."""
    if isinstance(item.data, bytes):
        return item.data
    prefix = DATA_URI.match(item.data)
    text = item.data[prefix.end() if prefix else 0 :].translate(URL_SAFE_AND_BLANKS)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidRequest(
            f"{item.label} is not base64 or a data URI; paths and URLs are not read, "
            "so send the file's content"
        ) from None


class MediaDecoder:
    """Decodes one request's items, which share one budget of decoded bytes."""

    def __init__(self, limits: Limits, max_pixels: int) -> None:
        self._limits = limits
        self._max_pixels = max_pixels
        self._num_samples = 0
        self._num_bytes = 0

    def decode(self, item: InlineMedia) -> Media:
        data = media_bytes(item)
        read = {"image": self._read_image, "video": self._read_video, "audio": self._read_audio}
        check_cancelled()
        with _naming(item):
            array, rate = read[item.modality](io.BytesIO(data))
        # The shape is part of the key, as the other items of a request can change it.
        digest = hashlib.sha256(data)
        digest.update(repr(array.shape).encode())
        name = f"{item.modality}-{digest.hexdigest()}"
        return Media(item.modality, Tensor.from_numpy(array), name, rate)

    def _read_image(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        image = images.open_image(file, self._limits)
        self._reserve_frames(1, image.width, image.height)
        max_pixels = min(self._max_pixels, self._limits.max_kept_pixels // IMAGE_SHARE)
        return images.read_pixels(image, max_pixels), 0.0

    def _read_video(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        """Evenly spaced frames, two a second while they fit `max_video_frames`."""
        with self._open(file, "video") as container:
            stream = container.streams.video[0]
            width, height = stream.width, stream.height
            # Headers may lack a frame count or lie about it; counting packets decodes nothing.
            total = sum(1 for p in container.demux(stream) if p.size and not p.is_discard)
            duration = total / float(stream.average_rate or stream.guessed_rate or VIDEO_RATE)
        if not width * height:
            raise ValueError("its frames are damaged, or far over max_image_pixels")
        count = min(total, max(2, round(duration * VIDEO_RATE)), self._limits.max_video_frames)
        self._reserve_frames(count, width, height)
        # Every frame is decoded to reach the wanted ones, and a still scene takes next to no bytes.
        self._limits.check("max_video_pixels", total * width * height, "pixels in all frames")
        wanted = set(np.linspace(0, total - 1, count).round().astype(int).tolist())
        columns, rows = images.scaled_size(width, height, self._max_pixels // max(count, 1))
        frames: list[NDArray[Any]] = []
        with self._open(file, "video") as container:
            for index, frame in enumerate(container.decode(video=0)):
                check_cancelled()
                if (size := frame.width * frame.height) > width * height:  # It grew midway.
                    self._limits.check("max_image_pixels", size, "pixels")
                    self._limits.check("max_video_pixels", total * size, "pixels in all frames")
                if index in wanted:
                    pixels = frame.to_ndarray(format="rgb24", width=columns, height=rows)
                    frames.append(np.rot90(pixels, round(frame.rotation / 90)))
        if not frames:
            raise ValueError("it has no frames")
        return np.stack(frames), len(frames) / duration

    def _read_audio(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        import av

        resampler = av.AudioResampler(format="s16", layout="mono", rate=AUDIO_RATE)
        pieces: list[NDArray[Any]] = []
        with self._open(file, "audio") as container:
            for frame in container.decode(audio=0):
                check_cancelled()
                # Counted first: at a rate of a few hertz, one small frame resamples to gigabytes.
                num_samples = frame.samples * AUDIO_RATE // frame.rate
                self._reserve(num_samples * np.float32().itemsize)
                self._num_samples += num_samples
                seconds = self._num_samples // AUDIO_RATE
                self._limits.check("max_audio_seconds", seconds, "seconds of audio")
                pieces += [piece.to_ndarray()[0] for piece in resampler.resample(frame)]
        pieces += [piece.to_ndarray()[0] for piece in resampler.resample(None)]
        if not pieces:
            raise ValueError("it has no samples")
        return np.concatenate(pieces).astype(np.float32) / 32768, AUDIO_RATE

    def _open(self, file: io.BytesIO, kind: str) -> "InputContainer":
        import av

        # Opening decodes a frame already. FFmpeg counts its padding too, hence the slack.
        guard = {"max_pixels": str(min(2 * self._limits.max_image_pixels + 65536, 2**31 - 1))}
        file.seek(0)
        container = av.open(file, "r", options=guard, container_options=CONTAINER_OPTIONS)
        streams = [stream for stream in container.streams if stream.type == kind]
        if not streams or not streams[0].codec_context:
            container.close()
            raise ValueError(f"it has no {kind} stream in a known codec")
        streams[0].codec_context.options = guard
        return container

    def _reserve_frames(self, count: int, width: int, height: int) -> None:
        self._limits.check("max_image_pixels", width * height, "pixels")
        self._reserve(count * width * height * 3)

    def _reserve(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        self._limits.check("max_media_bytes", self._num_bytes, "bytes of decoded media")
