import base64
import io

import av
import numpy as np

from enginebay.common.limits import Limits
from enginebay.common.media.decode import decode_media
from enginebay.common.media.inline import InlineMedia


def decode(modality, data, **limits):
    """Bytes travel as bare base64, as LocalAI sends them."""
    text = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    return decode_media([InlineMedia(modality, text, "Item[3]")], Limits(**limits))[0]


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def video_file(frames, rate=10, format="mp4", codec="libx264", rotation=0):
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def audio_file(channels, rate, format="wav", codec="pcm_s16le"):
    layout = "stereo" if len(channels) == 2 else "mono"
    frame = av.AudioFrame.from_ndarray(np.asarray(channels, np.float32), "fltp", layout)
    frame.rate = rate
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
