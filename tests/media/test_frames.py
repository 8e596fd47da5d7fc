import numpy as np
import pytest
from PIL import Image

from jaxops.media import read_frames
from jaxops.media._frames import open_source
from tests.media.scene import FRAMES, GREY, RGB, as_rgb, mean_error
from tests.models.clips import NOISE

pytestmark = pytest.mark.any_jax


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


def test_the_frames_of_a_folder_share_one_scale(tmp_path):
    """By itself, the first would be taken for 8 bits, and be 16 times too bright."""
    deep = np.stack([GREY * np.uint16(n) for n in (1, 16, 4)])
    for index, frame in enumerate(deep):
        Image.fromarray(frame).save(tmp_path / f"{index}.{'tif' if index else 'png'}")
    np.testing.assert_array_equal(list(read_frames(tmp_path)), as_rgb(deep >> 4))


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif"])
def test_an_animation_gives_its_frames_and_their_times(tmp_path, name):
    frames, delays = as_rgb(FRAMES[:6, ..., 2]), [40, 40, 500, 40, 100, 40]
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=delays, lossless=True)
    np.testing.assert_array_equal(list(read_frames(tmp_path / name)), frames)
    timings = [frame.timing for frame in open_source(tmp_path / name).decode()]
    assert [1000 * each.duration for each in timings] == delays
    assert [1000 * each.start for each in timings] == [0, 40, 80, 580, 620, 720]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.jpg"])
def test_a_picture_is_one_frame(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif, lossless=True, quality=95)
    assert mean_error(list(read_frames(tmp_path / name)), [RGB]) < 2


def test_nothing_to_read(tmp_path):
    with pytest.raises(ValueError, match="holds no pictures"):
        read_frames(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a video file nor a folder"):
        read_frames(tmp_path / "absent.mp4")
