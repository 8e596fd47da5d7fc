import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxops.media import read_frames, read_image
from tests.media.scene import DISC, FRAMES, GREY, RGB, as_rgb, mean_error
from tests.media.videos import write_video

pytestmark = pytest.mark.any_jax
DEEP_RGB, DEEP_GREY = RGB.astype("uint16"), GREY.astype("uint16")
ALPHA = np.full_like(GREY, 255)
RAMP = np.tile(np.arange(256, dtype="uint16"), (3, 1))
STACK = FRAMES[:6, ..., 2]


@pytest.fixture
def write(tmp_path):
    def write(array, **options):
        tifffile.imwrite(tmp_path / "a.tif", array, **options)
        return tmp_path / "a.tif"

    return write


COLOUR = {
    "8-bit": (RGB, {}),
    "12-in-16": (DEEP_RGB * 16, {}),
    "big-endian": (DEEP_RGB * 257, {"byteorder": ">"}),
    "planar": (np.moveaxis(DEEP_RGB * 257, -1, 0), {"planarconfig": "separate"}),
    "tiled-bigtiff": (RGB, {"tile": (32, 32), "bigtiff": True}),
    "lzw": (DEEP_RGB * 4, {"compression": "lzw", "predictor": True}),
    "packbits": (RGB, {"compression": "packbits"}),
    "zstd": (RGB, {"compression": "zstd"}),
    "half": ((RGB / 255).astype("f2"), {}),
    "float": (RGB / np.float32(255), {"compression": "zlib", "predictor": True}),
    "double": (RGB / 255 + 1e-7, {}),
    "alpha": (np.dstack([RGB, ALPHA]), {"extrasamples": ["unassalpha"]}),
    "16-bit-alpha": (np.dstack([RGB, ALPHA]) * np.uint16(257), {"extrasamples": ["assocalpha"]}),
    "infrared-band": (np.dstack([RGB, GREY]), {"extrasamples": ["unspecified"]}),
    "grey-bands": (DEEP_RGB * 16, {"photometric": "minisblack", "planarconfig": "contig"}),
    "cmyk": (np.dstack([~RGB, ~ALPHA]), {"photometric": "separated"}),
    "turned-by-text": (np.rot90(RGB), {"extratags": [(274, "s", 0, "6")]}),
    "turned": (np.rot90(RGB), {"extratags": [(274, "H", 1, 6)]}),
}


@pytest.mark.parametrize("label", COLOUR)
def test_colour(write, label):
    array, options = COLOUR[label]
    np.testing.assert_array_equal(read_image(write(array, **{"photometric": "rgb"} | options)), RGB)


GREYS = {
    "under-256": (DEEP_GREY, {}),
    "10-in-16": (DEEP_GREY * 4, {}),
    "14-in-16": (DEEP_GREY * 64, {}),
    "packed-12": (DEEP_GREY * 16, {"bitspersample": 12}),
    "signed": (DEEP_GREY.astype("i2") * 16, {}),
    "32-bit": (DEEP_GREY.astype("u4") * 257, {}),
    "white-is-zero": (~GREY, {"photometric": "miniswhite"}),
    "deep-white-is-zero": (~(DEEP_GREY * 257), {"photometric": "miniswhite"}),
    "palette": (~GREY, {"photometric": "palette", "colormap": RAMP[:, ::-1] * 257}),
    "8-bit-palette": (~GREY, {"photometric": "palette", "colormap": RAMP[:, ::-1]}),
}


@pytest.mark.parametrize("label", GREYS)
def test_grey(write, label):
    array, options = GREYS[label]
    np.testing.assert_array_equal(read_image(write(array, **options)), as_rgb(GREY))


def test_few_bits(write, tmp_path):
    np.testing.assert_array_equal(
        read_image(write(GREY >> 4, bitspersample=4)), as_rgb((GREY >> 4) * 17)
    )
    Image.fromarray(DISC).save(tmp_path / "fax.tif", compression="group4")
    np.testing.assert_array_equal(read_image(tmp_path / "fax.tif"), as_rgb(255 * DISC))


@pytest.mark.parametrize("kind", ["jpeg", "lab", "ycbcr"])
def test_other_colour_models(write, tmp_path, kind):
    path = write(RGB, compression="jpeg")
    if kind != "jpeg":
        Image.fromarray(RGB).convert({"lab": "LAB", "ycbcr": "YCbCr"}[kind]).save(path)
    assert mean_error(read_image(path), RGB) < 2


def test_a_frame_that_ffmpeg_wrote(tmp_path):
    """Its colour is subsampled, and its levels are a video's."""
    write_video(tmp_path / "a.tif", [RGB], "tiff", options={}, update="1")
    assert mean_error(read_image(tmp_path / "a.tif"), RGB) < 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_ycbcr_is_upright(tmp_path, orientation):
    for mode in ("RGB", "YCbCr"):
        image = Image.fromarray(RGB).convert(mode)
        image.save(tmp_path / f"{mode}.tif", tiffinfo={274: orientation})
    assert mean_error(*(read_image(path) for path in tmp_path.iterdir())) < 2


def test_premultiplied_alpha_is_shown_over_white(write):
    pixel = np.uint8([[[100, 0, 0, 128]]])
    path = write(pixel, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(read_image(path), [[[227, 127, 127]]], atol=1)


def test_a_thumbnail_is_not_the_picture(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(RGB[::8, ::8], subfiletype=1)
        file.write(RGB)
    np.testing.assert_array_equal(read_image(path), RGB)
    np.testing.assert_array_equal(list(read_frames(path)), [RGB])


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (DEEP_GREY.astype("i2") - 1000, {}, "values from -967 to -745"),
        (GREY.astype("i1"), {}, "values from -128 to 127"),
        (np.where(DISC, np.nan, GREY / 255), {}, r"not numbers \(NaN\)"),
        (np.where(DISC, np.inf, GREY / 255), {}, "to inf"),
        (GREY.astype("c8"), {}, "complex64"),
        (np.dstack([GREY] * 5), {"photometric": "minisblack", "planarconfig": "contig"}, "5 bands"),
        (np.dstack([GREY] * 5), {}, "5 bands"),
        (np.dstack([GREY] * 2), {}, "2 bands"),
    ],
)
def test_what_is_unclear_is_refused(write, array, options, cause):
    with pytest.raises(ValueError, match=rf"a\.tif cannot be read: .*{cause}"):
        read_image(write(array, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
        {"metadata": None},
        {"volumetric": True},
    ],
    ids=str,
)
def test_a_stack(write, options):
    path = write(STACK, **options)
    np.testing.assert_array_equal(list(read_frames(path)), as_rgb(STACK))
    np.testing.assert_array_equal(read_image(path), as_rgb(STACK[0]))


def test_stacks_that_were_written_page_by_page(tmp_path):
    first, *rest = map(Image.fromarray, FRAMES[:6])
    first.save(tmp_path / "a.tiff", save_all=True, append_images=rest, compression="tiff_lzw")
    for frame in FRAMES[:6]:
        tifffile.imwrite(tmp_path / "b.tif", frame, append=True)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(list(read_frames(path)), FRAMES[:6])


def test_the_pages_of_a_stack_share_one_scale(write):
    stack = np.stack([DEEP_GREY, DEEP_GREY * 16])
    np.testing.assert_array_equal(list(read_frames(write(stack))), as_rgb(stack >> 4))


def test_a_stack_with_time_and_channels_is_refused(write):
    path = write(STACK.reshape(3, 2, 96, 128), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(ValueError, match=r"several axes \(T = 3, C = 2\)"):
        list(read_frames(path))


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "zlib"}], ids=str)
def test_a_stack_that_is_cut_off(write, options):
    path = write(STACK, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = read_frames(path)
    np.testing.assert_array_equal(next(frames), as_rgb(STACK[0]))
    with pytest.raises(ValueError, match=r"a\.tif is cut off"):
        list(frames)


@pytest.mark.parametrize("name", ["png", "jpeg2k"])
def test_other_formats_with_deep_colour(tmp_path, name):
    (path := tmp_path / "a").write_bytes(getattr(imagecodecs, f"{name}_encode")(DEEP_RGB * 16))
    np.testing.assert_array_equal(read_image(path), RGB)


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_ppm_with_12_bits(tmp_path, white):
    header = f"P6 128 96 {white}\n".encode()
    (path := tmp_path / "a.ppm").write_bytes(header + (DEEP_RGB * 16).astype(">u2").tobytes())
    np.testing.assert_allclose(read_image(path).astype(int), RGB, atol=1)
