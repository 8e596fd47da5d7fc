import numpy as np
import pytest
from PIL import Image

from jaxops.media import read_frames
from jaxops.media._frames import open_source
from tests.media.videos import spoil, write_video
from tests.models.clips import NOISE


def test_a_folder_is_read_in_natural_order(tmp_path):
    for frame, name in zip(NOISE, ["f_1.png", "F_2.PNG", "f_10.bmp", "f_011.png"], strict=False):
        Image.fromarray(frame).save(tmp_path / name)
    for stray in (".DS_Store", "._f_1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "masks.png").mkdir()
    np.testing.assert_array_equal(list(read_frames(tmp_path)), NOISE[:4])
    Image.fromarray(NOISE[0]).save(tmp_path / "f_01.jpg")
    with pytest.raises(ValueError, match="named as the same frame"):
        read_frames(tmp_path)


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


def test_cut_off_videos(tmp_path):
    whole = write_video(tmp_path / "a.mkv", NOISE)
    early = write_video(tmp_path / "b.mp4", NOISE, movflags="faststart")
    late = write_video(tmp_path / "c.mp4", NOISE)
    for path in (whole, early, late):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match=r"may be cut off: it ends before frame \d+"):
        assert 0 < len(list(read_frames(whole))) < len(NOISE)
    with pytest.raises(ValueError, match=r"Cannot decode frame \d+"):
        list(read_frames(early))
    with pytest.raises(ValueError, match="cannot be read as a video"):
        read_frames(late)


def test_nothing_to_read(tmp_path):
    with pytest.raises(ValueError, match="holds no pictures"):
        read_frames(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a video file nor a folder"):
        read_frames(tmp_path / "absent.mp4")


def test_metadata_that_is_not_utf8(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype="u1")
    path = write_video(tmp_path / "clip.mp4", frames)
    data = path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    np.testing.assert_array_equal(list(read_frames(path)), frames)
