import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter
from skimage import data

from jaxops.media import read_mask
from tests.media.scene import DISC, LABELS, PALETTE, RGB, SQUARE, as_rgb
from tests.models.scenes import iou

pytestmark = pytest.mark.any_jax
WHITE = DISC * np.uint8(255)
PHOTO = data.astronaut()[100:196, 180:308]
OPAQUE = np.full_like(WHITE, 255)
COLOURS = np.array(PALETTE, "uint8").reshape(3, 3)


def with_palette(indices, palette=PALETTE):
    image = Image.fromarray(np.asarray(indices, "uint8"))
    image.putpalette(palette)
    return image


def blurred(array):
    return np.asarray(Image.fromarray(array).filter(ImageFilter.GaussianBlur(1.5)))


@pytest.fixture
def reread(tmp_path):
    def reread(image, name="mask.png", **options):
        if name.endswith(".tif"):
            tifffile.imwrite(tmp_path / name, image, **options)
        else:
            image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
            image.save(tmp_path / name, **options)
        labels = read_mask(tmp_path / name)
        assert labels.dtype == "int32"
        return labels

    return reread


ONE_OBJECT = {
    "white": (WHITE, {}),
    "one-bit": (DISC, {}),
    "ones": (DISC.astype("uint8"), {}),
    "16-bit-ones": (DISC.astype("uint16"), {}),
    "16-bit-white": (DISC * np.uint16(65535), {}),
    "rgb": (as_rgb(WHITE), {}),
    "red": (DISC[..., None] * np.uint8([255, 0, 0]), {}),
    "opaque": (np.dstack([WHITE] * 3 + [OPAQUE]), {}),
    "white-on-transparent": (np.dstack([WHITE] * 4), {}),
    "only-in-alpha": (np.dstack([OPAQUE] * 3 + [WHITE]), {}),
    "black-on-transparent": (np.dstack([0 * WHITE] * 3 + [WHITE]), {}),
    "grey-and-alpha": (np.dstack([OPAQUE, WHITE]), {}),
    "translucent-paint": (DISC[..., None] * np.uint8([255, 0, 0, 100]), {}),
    "photo-cut-out": (np.dstack([PHOTO, WHITE]), {}),
    "dark-cut-out": (np.dstack([data.camera()[200:296, 100:228] // 3, WHITE]), {}),
    "quantised-cut-out": (Image.fromarray(np.dstack([PHOTO, WHITE])).quantize(32), {}),
    "plotted": (np.uint8([(68, 1, 84), (253, 231, 36)])[DISC * 1], {}),
    "black-with-a-clear-margin": (np.dstack([WHITE, np.pad(OPAQUE[4:], ((4, 0), (0, 0)))]), {}),
    "palette": (with_palette(DISC), {}),
    "transparent-palette": (with_palette(DISC), {"transparency": 0}),
    "white-comes-first": (with_palette(~DISC, [255] * 3 + [0] * 3), {}),
    "transparent-comes-second": (with_palette(~DISC, [255] * 3 + [9] * 3), {"transparency": 1}),
    "transparent-colour": (WHITE, {"transparency": 0}),
    "gif": (WHITE, {"name": "a.gif"}),
    "bmp": (DISC, {"name": "a.bmp"}),
    "webp": (WHITE, {"name": "a.webp", "lossless": True}),
    "floats": (DISC.astype("f4"), {"name": "a.tif"}),
    "booleans": (DISC, {"name": "a.tif"}),
    "64-bit": (DISC.astype("i8"), {"name": "a.tif"}),
}


@pytest.mark.parametrize("label", ONE_OBJECT)
def test_one_object(reread, label):
    image, options = ONE_OBJECT[label]
    np.testing.assert_array_equal(reread(image, **options), DISC)


SOFT = {
    "jpeg": (WHITE, {"name": "a.jpg"}),
    "poor-jpeg": (WHITE, {"name": "a.jpg", "quality": 20}),
    "red-jpeg": (DISC[..., None] * np.uint8([200, 0, 0]), {"name": "a.jpg"}),
    "grey-jpeg": (DISC * np.uint8(100), {"name": "a.jpg"}),
    "lossy-webp": (WHITE, {"name": "a.webp"}),
    "grey-webp": (DISC * np.uint8(100), {"name": "a.webp"}),
    "smoothed-dark": (blurred(DISC[..., None] * np.uint8([0, 0, 120])), {}),
    "smoothed-8-in-16": (blurred(WHITE).astype("uint16"), {}),
    "jpeg-in-tiff": (WHITE, {"name": "a.tif", "compression": "jpeg"}),
    "smoothed": (blurred(WHITE), {}),
    "smoothed-16-bit": (blurred(WHITE) * np.uint16(257), {}),
    "smoothed-alpha": (np.dstack([OPAQUE] * 3 + [blurred(WHITE)]), {}),
    "probabilities": (blurred(WHITE) / np.float32(255), {"name": "a.tif"}),
}


@pytest.mark.parametrize("label", SOFT)
def test_a_soft_edge_is_cut_halfway(reread, label):
    image, options = SOFT[label]
    labels = reread(image, **options)
    assert np.unique(labels).tolist() == [0, 1]
    assert iou(labels > 0, DISC) > 0.98


@pytest.mark.parametrize("colour", [(255, 255, 255), (255, 0, 0)])
def test_a_box_that_was_scaled_down(reread, colour):
    box = np.zeros((40, 60, 3), "uint8")
    box[11:31, 21:51] = colour
    labels = reread(Image.fromarray(box).reduce(2))
    assert labels.max() == 1 and labels[6:15, 11:25].all() and not labels[:5].any()


def test_a_jpeg_that_was_saved_again_as_png(reread, tmp_path):
    Image.fromarray(WHITE).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(reread(image), DISC)


SEVERAL = {
    "palette": (with_palette(LABELS), {}, [1, 2]),
    "transparent-palette": (with_palette(LABELS), {"transparency": 0}, [1, 2]),
    "gaps": (with_palette(3 * LABELS, np.repeat(COLOURS, 3, 0).ravel().tolist()), {}, [3, 6]),
    "one-colour": (with_palette(LABELS, [0] * 3 + [255] * 6), {}, [1, 2]),
    "grey": (LABELS, {}, [1, 2]),
    "bright-grey": (np.uint8([0, 128, 255])[LABELS], {}, [128, 255]),
    "colours": (COLOURS[LABELS], {}, [1, 2]),
    "colours-on-transparent": (np.dstack([COLOURS[LABELS], OPAQUE * (LABELS > 0)]), {}, [1, 2]),
    "red-and-black": (
        np.uint8([(0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 255)])[LABELS],
        {},
        [1, 2],
    ),
    "opacities": (np.uint8([(0, 0, 0, 0), (255, 0, 0, 100), (0, 255, 0, 255)])[LABELS], {}, [1, 2]),
    "on-white": (np.uint8([(255, 255, 255), (255, 0, 0), (0, 0, 0)])[LABELS], {}, [1, 2]),
    "palette-on-white": (with_palette(LABELS, [255] * 3 + [0] * 3 + [0, 128, 0]), {}, [1, 2]),
    "16-bit": (np.uint16([0, 1000, 26001])[LABELS], {}, [1000, 26001]),
    "32-bit": (np.int32([0, 7, 70000])[LABELS], {"name": "a.tif"}, [7, 70000]),
    "floats": (LABELS.astype("f4"), {"name": "a.tif"}, [1, 2]),
}


@pytest.mark.parametrize("label", SEVERAL)
def test_several_objects_keep_their_numbers(reread, label):
    image, options, numbers = SEVERAL[label]
    np.testing.assert_array_equal(reread(image, **options), np.array([0, *numbers])[LABELS])


def test_many_cells_that_touch(reread):
    cells = np.arange(300, dtype="uint16").reshape(15, 20).repeat(8, 0).repeat(8, 1)
    np.testing.assert_array_equal(reread(cells), cells)


def test_small_objects_are_not_taken_for_a_soft_edge(reread):
    labels = LABELS.copy()
    labels[90, 10:60:10] = range(3, 8)
    for image in (labels, with_palette(labels, [*PALETTE, *range(100, 115)])):
        np.testing.assert_array_equal(reread(image), labels)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_mask_is_upright(reread, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(reread(np.rot90(WHITE), name, exif=exif), DISC)


@pytest.mark.parametrize(
    ("image", "name", "cause"),
    [
        (RGB, "a.jpg", "several colours that blend"),
        (data.astronaut(), "a.png", "several colours that blend"),
        (2 * COLOURS[LABELS].clip(0, 120), "a.jpg", "several colours that blend"),
        (SQUARE * np.uint8(2), "a.jpg", "nearly black"),
        (LABELS.astype("i2") - 1, "a.tif", "labels run from -1 to 1"),
    ],
    ids=["lossy-photo", "photo", "lossy-colours", "lossy-labels", "negative"],
)
def test_what_is_unclear_is_refused(reread, image, name, cause):
    with pytest.raises(ValueError, match=f"{name} cannot be read: .*{cause}"):
        reread(image, name)
