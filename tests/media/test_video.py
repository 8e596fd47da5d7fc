from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest

from jaxops.media import read_frames
from jaxops.media._frames import open_source
from jaxops.media._write_video import CODECS, VideoWriter
from tests.media import videos
from tests.media.scene import DISC, FRAMES, GREY, RGB, as_hdr, as_rgb, mean_error
from tests.media.videos import spoil, write_video
from tests.models.clips import NOISE

pytestmark = pytest.mark.any_jax
OPEN_GOP = "keyint=10:scenecut=0:open-gop=1:b-adapt=0:repeat-headers=1"
QUIET = {"x265-params": "log-level=none"}


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_video_is_upright(tmp_path, quarters, mirrored):
    path = write_video(tmp_path / "a.mp4", NOISE[:3], turn=(90 * quarters, mirrored))
    want = np.rot90(NOISE[:3], quarters, (1, 2))
    np.testing.assert_array_equal(list(read_frames(path)), want[:, :, ::-1] if mirrored else want)


def test_a_name_is_never_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(
        list(read_frames(write_video("pipe:%d.mkv", NOISE[:2]))), NOISE[:2]
    )


def test_a_damaged_frame_keeps_its_place_among_reordered_ones(tmp_path):
    frames = [np.roll(NOISE[0], t, 1) for t in range(12)]
    options = {"x264-params": "bframes=2:b-adapt=0:b-pyramid=none"}
    spoil(path := write_video(tmp_path / "a.mp4", frames, "libx264", options=options), 5)
    assert [isinstance(x, Exception) for x in open_source(path).decode()] == [
        t == 5 for t in range(12)
    ]
    with pytest.raises(ValueError, match=r"Cannot decode frame 5 of .*a\.mp4"):
        list(read_frames(path))


def test_metadata_that_is_not_utf8(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype="u1")
    path = write_video(tmp_path / "clip.mp4", frames)
    data = path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    np.testing.assert_array_equal(list(read_frames(path)), frames)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": OPEN_GOP}),
        ("libx265", {"x265-params": f"{OPEN_GOP}:log-level=none"}),
    ],
    ids=["h264", "hevc"],
)
def test_a_clip_that_was_cut_without_encoding(tmp_path, codec, options, suffix):
    """Its first packets refer to frames that are gone."""
    whole = write_video(tmp_path / "whole.mp4", FRAMES, codec, options=options)
    part = videos.copy_packets(whole, tmp_path / f"part{suffix}", from_key_frame=2)
    np.testing.assert_array_equal(list(read_frames(part)), list(read_frames(whole))[10:])


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_hdr_is_near_its_sdr_picture(tmp_path, transfer):
    frame = av.VideoFrame.from_ndarray(as_hdr(RGB, transfer), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
    tags = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    path = write_video(tmp_path / "a.mov", [frame] * 4, "libx265", options=QUIET, stream=tags)
    got = next(read_frames(path))
    assert np.median(got[DISC]) > 235
    assert mean_error(got, RGB) < 12


def test_sdr_is_left_as_it_is(tmp_path):
    tags = {"color_primaries": 1, "color_trc": 1}
    path = write_video(tmp_path / "a.mp4", FRAMES[:2], stream=tags)
    np.testing.assert_array_equal(list(read_frames(path)), FRAMES[:2])


def test_colours_that_cannot_be_converted_are_named(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", FRAMES[:2], "libx264", options={"x264-params": "colormatrix=bt2020c"}
    )
    with pytest.raises(ValueError, match=r"a\.mp4 has a colour space that FFmpeg cannot convert"):
        list(read_frames(path))


def test_a_video_of_12_bits_in_16(tmp_path):
    frames = [av.VideoFrame.from_ndarray(GREY * np.uint16(n), "gray16le") for n in (1, 16)]
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", None, {}, stream={"pix_fmt": "gray16le"})
    np.testing.assert_array_equal(list(read_frames(path)), as_rgb(np.stack([GREY >> 4, GREY])))


def copy_of(source, path):
    writer = VideoWriter(path)
    for frame in open_source(source).decode():
        writer.add(frame.pixels, frame.timing)
    writer.close()
    return videos.playback(path)


@pytest.mark.parametrize("suffix", CODECS)
def test_a_copy_keeps_a_variable_rate_and_the_aspect(tmp_path, suffix):
    times, wide = [index**2 / 10 for index in range(8)], {"sample_aspect_ratio": Fraction(4, 3)}
    source = write_video(tmp_path / "a.mkv", FRAMES[:8], "libx264", times=times, stream=wide)
    got, end, aspect = copy_of(source, tmp_path / f"copy{suffix}")
    np.testing.assert_allclose([*got, end], [*times, 5], atol=1e-3)
    height, width, _ = next(read_frames(tmp_path / f"copy{suffix}")).shape
    assert aspect * width / height == pytest.approx(16 / 9, 0.01)


def test_a_turned_video_turns_its_aspect(tmp_path):
    wide = {"sample_aspect_ratio": Fraction(4, 3)}
    source = write_video(tmp_path / "a.mp4", FRAMES[:2], turn=(90,), stream=wide)
    assert copy_of(source, tmp_path / "copy.mp4")[2] == Fraction(3, 4)


def test_a_copy_of_a_browsers_recording(tmp_path):
    """It states no duration, and its clock's 1,000 ticks a second as its rate."""
    times = np.cumsum([0, *np.random.default_rng(0).integers(60, 140, 29)]) / 1000
    source = tmp_path / "a.webm"
    write_video(source, FRAMES[:30], "libvpx", None, {}, times, {"rate": 1000}, live="1")
    got, end, _ = copy_of(source, tmp_path / "copy.mp4")
    np.testing.assert_allclose(got, times, atol=1e-3)
    assert 0.02 < end - times[-1] < 0.15


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.avi", "libx264", 10), ("a.dv", "dvvideo", 25), ("a.h264", "libx264", 10)],
)
def test_a_copy_keeps_a_rate_that_is_stated_oddly(tmp_path, name, codec, rate):
    frames = (
        FRAMES[:12].repeat(6, 1).repeat(6, 2)[:, :, :720] if codec == "dvvideo" else FRAMES[:12]
    )
    source = write_video(tmp_path / name, frames, codec, options={}, stream={"rate": rate})
    got, end, aspect = copy_of(source, tmp_path / "copy.mp4")
    np.testing.assert_allclose([*got, end], np.arange(13) / rate, atol=1e-3)
    assert aspect == (Fraction(16, 15) if codec == "dvvideo" else 1)


CONTAINERS = {
    "a.mp4": ("libx264", {"movflags": "faststart"}),
    "a.mkv": ("libx264", {}),
    "a.webm": ("libvpx", {}),
    "a.avi": ("libx264", {}),
    "b.avi": ("mjpeg", {}),
    "a.wmv": ("wmv2", {}),
    "a.flv": ("libx264", {}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_whole_file_is_told_from_one_that_is_cut_off(tmp_path, name):
    codec, options = CONTAINERS[name]
    path = write_video(tmp_path / name, NOISE, codec, options={}, **options)
    whole, got = list(read_frames(path)), []
    assert len(whole) == len(NOISE)
    with pytest.raises(ValueError, match=rf"{name} is cut off: it ends before frame \d+") as error:
        got.extend(read_frames(videos.cut_off(path)))
    assert len(got) > 20 and f"frame {len(got)}." in str(error.value)
    np.testing.assert_array_equal(got, whole[: len(got)])


def test_a_file_that_has_lost_its_index(tmp_path):
    with pytest.raises(ValueError, match="cannot be read as a video"):
        read_frames(videos.cut_off(write_video(tmp_path / "a.mp4", NOISE)))


def test_a_wmv_that_was_streamed_is_whole(tmp_path):
    source = write_video(tmp_path / "a.wmv", NOISE, "wmv2", options={})
    with (path := tmp_path / "b.wmv").open("wb") as file:
        videos.copy_packets(source, SimpleNamespace(write=file.write), "asf")
    assert len(list(read_frames(path))) == len(NOISE)


def test_a_copy_of_a_video_that_came_out_of_an_avi(tmp_path):
    """Its frames have one another's timestamps."""
    source = write_video(tmp_path / "a.avi", FRAMES, "libx264", options={})
    videos.copy_packets(source, tmp_path / "b.mp4")
    assert copy_of(tmp_path / "b.mp4", tmp_path / "copy.mp4")[1] == pytest.approx(4, abs=0.35)
