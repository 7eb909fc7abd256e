import av
import numpy as np
import pytest

from enginebay.common.errors import InvalidRequest
from tests.common.media.support import audio_file, decode, video_file


def fade(count, height=32, width=48):
    """Each frame's brightness is five times its number."""
    return [np.full((height, width, 3), 5 * index, np.uint8) for index in range(count)]


def frame_numbers(media):
    return (media.data.to_numpy().mean(axis=(1, 2, 3)) / 5).tolist()


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4"), ("mpegts", "libx264")],
)
def test_video_is_sampled_twice_a_second_from_first_frame_to_last(format, codec):
    media = decode("video", video_file(fade(30), 10, format, codec))
    assert media.data.shape == (6, 32, 48, 3)
    assert frame_numbers(media) == pytest.approx([0, 6, 12, 17, 23, 29], abs=0.9)
    assert media.rate == pytest.approx(2)


@pytest.mark.parametrize(
    ("count", "limit", "numbers", "rate"),
    [(41, 3, [0, 20, 40], 3 / 4.1), (3, 32, [0, 2], 2 / 0.3), (1, 32, [0], 10)],
    ids=["long", "short", "still"],
)
def test_the_rate_follows_the_frames_kept(count, limit, numbers, rate):
    media = decode("video", video_file(fade(count)), max_video_frames=limit)
    assert (frame_numbers(media), media.rate) == (
        pytest.approx(numbers, abs=0.7),
        pytest.approx(rate),
    )


@pytest.mark.parametrize(
    ("degrees", "shape", "corner"),
    [(90, (48, 32), (-1, 0)), (180, (32, 48), (-1, -1)), (-90, (48, 32), (0, -1))],
)
def test_a_phones_rotation_is_applied(degrees, shape, corner):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:16, :16] = 255
    found = decode("video", video_file([frame] * 2, rotation=degrees)).data.to_numpy()[0]
    assert found.shape[:2] == shape
    assert found[corner].min() > 200  # Counter-clockwise, from the top left.


@pytest.mark.parametrize(
    "limit",
    [
        {"max_image_pixels": 640 * 480 - 1},
        {"max_image_pixels": 100},
        {"max_media_bytes": 640 * 480 * 5},
        {"max_video_pixels": 640 * 480 * 3},
    ],
)
@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_a_video_over_a_limit_is_refused(limit, format):
    with pytest.raises(InvalidRequest, match=rf"Item\[3\].*{next(iter(limit))}"):
        decode("video", video_file(fade(4, 480, 640), format=format), **limit)


def test_frames_that_grow_midway_are_scaled_and_limited():
    data = b"".join(video_file(f, format="mpegts") for f in (fade(50) * 2, fade(4, 96, 128)))
    assert decode("video", data).data.shape[1:] == (32, 48, 3)
    with pytest.raises(InvalidRequest, match="max_image_pixels"):
        decode("video", data, max_image_pixels=96 * 128 - 1)


@pytest.mark.parametrize(
    ("rate", "format", "codec"),
    [
        (8000, "wav", "pcm_u8"),
        (16000, "wav", "pcm_f32le"),
        (44100, "mp3", "libmp3lame"),
        (48000, "ogg", "libopus"),
        (48000, "mp4", "aac"),
        (96000, "flac", "flac"),
    ],
)
@pytest.mark.parametrize("num_channels", [1, 2])
def test_audio_becomes_mono_at_16_khz_with_its_pitch_and_level(rate, format, codec, num_channels):
    media = decode("audio", audio_file([tone(rate)] * num_channels, rate, format, codec))
    samples = media.data.to_numpy()
    assert (media.rate, samples.dtype) == (16000, np.float32)
    assert len(samples) == pytest.approx(16000, rel=0.05)
    assert abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert samples[2000:14000].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


def test_audio_that_would_resample_to_gigabytes_is_refused_first(monkeypatch):
    data = audio_file([np.zeros(30_000)], 1)

    class Resampler:
        def __init__(self, **_): ...
        def resample(self, _):
            pytest.fail("resampled")

    monkeypatch.setattr(av, "AudioResampler", Resampler)
    with pytest.raises(InvalidRequest, match="max_media_bytes"):
        decode("audio", data, max_media_bytes=10_000)


def test_the_wrong_kind_of_stream_is_refused():
    with pytest.raises(InvalidRequest, match=r"Item\[3\].*no audio stream"):
        decode("audio", video_file(fade(2)))
    with pytest.raises(InvalidRequest, match=r"Item\[3\].*no video stream"):
        decode("video", audio_file([tone(8000)], 8000))


@pytest.mark.parametrize("modality", ["video", "audio"])
def test_damaged_files_are_refused(modality):
    for data in (
        b"",
        b"not media" * 99,
        video_file(fade(9))[:600],
        audio_file([tone(99)], 99)[:40],
    ):
        with pytest.raises(InvalidRequest, match=rf"Item\[3\] cannot be decoded as {modality}"):
            decode(modality, data)


@pytest.mark.parametrize("modality", ["video", "audio"])
def test_playlists_and_paths_do_not_reach_files(modality, tmp_path, monkeypatch):
    path = tmp_path / "clip.ts"
    video, audio = (
        video_file(fade(9), format="mpegts"),
        audio_file([tone(8000)], 8000, "mpegts", "aac"),
    )
    path.write_bytes(video if modality == "video" else audio)
    assert decode(modality, path.read_bytes()).data.data
    monkeypatch.chdir(tmp_path)  # A concat list takes only relative names.
    concat = b"ffconcat version 1.0\nfile clip.ts\n"
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path.as_uri()}\n#EXT-X-ENDLIST\n"
    for data in (concat, hls.encode(), str(path), path.as_uri()):
        with pytest.raises(InvalidRequest, match=r"Item\[3\]"):
            decode(modality, data)
