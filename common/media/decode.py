"""Decodes inline media. The format is sniffed, and nothing is ever read from a path or URL."""

import base64
import hashlib
import io
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..engine import Media
from ..errors import InvalidRequest
from ..limits import Limits
from ..request import InlineMedia
from ..tensor import Tensor

if TYPE_CHECKING:
    from av.container import InputContainer

AUDIO_RATE = 16_000
VIDEO_RATE = 2.0
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Playlist formats, which FFmpeg would also sniff, can point at files and URLs.
CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,wav,mp3,flac,aac,aiff",
    "protocol_whitelist": "none",
}
DATA_URI = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
URL_SAFE_AND_BLANKS = str.maketrans("-_", "+/", " \t\r\n")

Image.MAX_IMAGE_PIXELS = None  # max_image_pixels replaces Pillow's own limit.


def decode_media(items: Iterable[InlineMedia], limits: Limits) -> tuple[Media, ...]:
    decoder = MediaDecoder(limits)
    return tuple(map(decoder.decode, items))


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

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._num_bytes = 0

    def decode(self, item: InlineMedia) -> Media:
        data = media_bytes(item)
        read = {"image": self._read_image, "video": self._read_video, "audio": self._read_audio}
        try:
            array, rate = read[item.modality](io.BytesIO(data))
        except InvalidRequest as error:
            raise InvalidRequest(f"{item.label}: {error}") from None
        except UnidentifiedImageError:
            raise InvalidRequest(
                f"{item.label} cannot be decoded as an image; use {', '.join(IMAGE_FORMATS)}"
            ) from None
        except Exception as error:  # Decoders raise every kind of exception on damaged input.
            raise InvalidRequest(
                f"{item.label} cannot be decoded as {item.modality}: {error}"
            ) from None
        digest = hashlib.sha256(data).hexdigest()
        return Media(item.modality, Tensor.from_numpy(array), f"{item.modality}-{digest}", rate)

    def _read_image(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        image = Image.open(file, formats=IMAGE_FORMATS)
        self._reserve_frames(1, image.width, image.height)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB")), 0.0

    def _read_video(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        """Evenly spaced frames, two a second while they fit `max_video_frames`."""
        with _open(file, "video") as container:
            stream = container.streams.video[0]
            width, height = stream.width, stream.height
            # Headers may lack a frame count or lie about it; counting packets decodes nothing.
            total = sum(1 for packet in container.demux(stream) if packet.size)
            duration = total / float(stream.average_rate or stream.guessed_rate or VIDEO_RATE)
        count = min(total, max(2, round(duration * VIDEO_RATE)), self._limits.max_video_frames)
        self._reserve_frames(count, width, height)
        wanted = set(np.linspace(0, total - 1, count).round().astype(int).tolist())
        with _open(file, "video") as container:
            frames = [
                np.rot90(
                    frame.to_ndarray(format="rgb24", width=width, height=height),
                    round(frame.rotation / 90),
                )
                for index, frame in enumerate(container.decode(video=0))
                if index in wanted
            ]
        if not frames:
            raise ValueError("it has no frames")
        return np.stack(frames), len(frames) / duration

    def _read_audio(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        import av

        resampler = av.AudioResampler(format="s16", layout="mono", rate=AUDIO_RATE)
        pieces = []
        with _open(file, "audio") as container:
            for frame in container.decode(audio=0):
                for piece in resampler.resample(frame):
                    self._reserve(piece.samples * np.float32().itemsize)
                    pieces.append(piece.to_ndarray()[0])
        pieces += [piece.to_ndarray()[0] for piece in resampler.resample(None)]
        if not pieces:
            raise ValueError("it has no samples")
        return np.concatenate(pieces).astype(np.float32) / 32768, AUDIO_RATE

    def _reserve_frames(self, count: int, width: int, height: int) -> None:
        self._limits.check("max_image_pixels", width * height, "pixels")
        self._reserve(count * width * height * 3)

    def _reserve(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        self._limits.check("max_media_bytes", self._num_bytes, "bytes of decoded media")


def _open(file: io.BytesIO, kind: str) -> "InputContainer":
    import av

    file.seek(0)
    container = av.open(file, "r", container_options=CONTAINER_OPTIONS)
    if not any(stream.type == kind for stream in container.streams):
        container.close()
        raise ValueError(f"it has no {kind} stream")
    return container
