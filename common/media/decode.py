"""Decodes inline media. The format is sniffed, and nothing is ever read from a path or URL."""

import base64
import contextlib
import hashlib
import io
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ..engine import Media
from ..engine.tensor import Tensor
from ..errors import InvalidRequest
from ..limits import Limits
from ..pipeline.request import InlineMedia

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

# Pillow warns from its limit to twice that, where we refuse.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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
                f"{item.label} cannot be decoded as an image; send the content of a file "
                f"({', '.join(IMAGE_FORMATS)}), not a path or URL"
            ) from None
        except Exception as error:  # Decoders raise every kind of exception on damaged input.
            raise InvalidRequest(
                f"{item.label} cannot be decoded as {item.modality}: {error}"
            ) from None
        digest = hashlib.sha256(data).hexdigest()
        return Media(item.modality, Tensor.from_numpy(array), f"{item.modality}-{digest}", rate)

    def _read_image(self, file: io.BytesIO) -> tuple[np.ndarray, float]:
        # Merely opening a GIF can fill a canvas, which only Pillow's own guard comes before.
        Image.MAX_IMAGE_PIXELS = limit = self._limits.max_image_pixels
        try:
            image = Image.open(file, formats=IMAGE_FORMATS)
        except Image.DecompressionBombError:
            raise InvalidRequest(
                f"it is over the limit of {limit} pixels; send less, or raise max_image_pixels"
            ) from None
        self._reserve_frames(1, image.width, image.height)
        image.load()
        with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse a photo.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            image = _to_8_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB")), 0.0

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
        frames: list[NDArray[Any]] = []
        with self._open(file, "video") as container:
            for index, frame in enumerate(container.decode(video=0)):
                if (size := frame.width * frame.height) > width * height:  # It grew midway.
                    self._limits.check("max_image_pixels", size, "pixels")
                    self._limits.check("max_video_pixels", total * size, "pixels in all frames")
                if index in wanted:
                    pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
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
                # Counted first: at a rate of a few hertz, one small frame resamples to gigabytes.
                self._reserve(frame.samples * AUDIO_RATE // frame.rate * np.float32().itemsize)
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


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, not scale it."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)
