import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from jaxops.media import overlay, read_image
from jaxops.media._picture import as_picture
from tests.media import scene

pytestmark = pytest.mark.any_jax
RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), "uint8")
GREY = RGB[..., 0]
AS_GREY = np.stack([GREY] * 3, -1)


@pytest.fixture
def reread(tmp_path):
    def reread(image, name="picture.png", **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **options)
        result = read_image(tmp_path / name)
        assert result.dtype == "uint8"
        return result

    return reread


def write_png(path, width, height, depth, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff", "a.ppm", "a.webp", "ünï code.PNG"])
def test_lossless_formats(reread, name):
    np.testing.assert_array_equal(reread(RGB, name, lossless=True), RGB)


@pytest.mark.parametrize("name", ["a.jpg", "a.heic", "a.avif", "a.png", "a.tiff", "a.webp"])
def test_a_rotated_photo_is_upright(reread, name):
    pillow_heif.register_heif_opener()
    stored = np.zeros((32, 64, 3), "uint8")
    stored[:16, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise to view it.
    got = reread(stored, name, exif=exif.tobytes(), quality=95)
    np.testing.assert_array_equal(got > 127, np.rot90(stored, -1) > 127)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_as_a_file_and_as_pillows_image(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        want = ImageOps.exif_transpose(image)
        for got in (read_image(path), as_picture(image), as_picture(want)):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_faulty_tag_does_not_hide_the_orientation(reread, name):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    unit_as_text = struct.pack("<HHI4s", 0x0128, 2, 2, b"2")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + unit_as_text + bytes(4)
    got = reread(np.rot90(scene.RGB), name, exif=exif, quality=95)
    assert scene.mean_error(got, scene.RGB) < 2
    got = reread(scene.RGB, name, exif=b"Exif\0\0not a table of tags", quality=95)
    assert scene.mean_error(got, scene.RGB) < 2


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_pillows_images_of_any_mode(mode):
    np.testing.assert_array_equal(as_picture(Image.fromarray(GREY).convert(mode)), AS_GREY)


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_an_hdr_photo_is_near_its_sdr_picture(tmp_path, transfer):
    signal = scene.as_hdr(scene.RGB, transfer)
    colours = {"transfer_characteristics": transfer, "color_primaries": 9, "matrix_coefficients": 9}
    photo = pillow_heif.from_bytes("RGB;16", (128, 96), signal.tobytes())
    photo.save(tmp_path / "a.heic", quality=95, **colours)
    assert scene.mean_error(read_image(tmp_path / "a.heic"), scene.RGB) < 12


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (GREY, "a.png"),
        *((GREY.astype("uint16") * factor, "a.png") for factor in (1, 4, 16, 64, 257)),
        (GREY.astype("uint16") * 257, "a.pgm"),
        ((GREY.astype("uint16") * 257).astype(">u2"), "a.tiff"),
        (GREY / np.float32(255), "a.tiff"),
        (Image.fromarray(GREY).convert("LA"), "a.png"),
        (Image.fromarray(GREY).convert("P"), "a.gif"),
    ],
)
def test_grey_in_every_depth(reread, image, name):
    np.testing.assert_array_equal(reread(image, name), AS_GREY)


@pytest.mark.parametrize("factor", [1, 16, 257])
def test_16_bit_colour(tmp_path, factor):
    rows = [row.tobytes() for row in (RGB.astype("uint16") * factor).astype(">u2")]
    np.testing.assert_array_equal(read_image(write_png(tmp_path / "a.png", 9, 6, 16, rows)), RGB)


def test_other_colour_modes(reread):
    np.testing.assert_array_equal(reread(Image.fromarray(RGB).convert("CMYK"), "a.tiff"), RGB)
    np.testing.assert_array_equal(reread(Image.fromarray(RGB).convert("RGBA")), RGB)
    np.testing.assert_array_equal(reread(GREY > 99), 255 * (AS_GREY > 99))


def test_transparency_shows_white(reread):
    rgba = np.array([[(10, 20, 30, 255), (10, 20, 30, 0), (0, 0, 0, 128)]], "uint8")
    assert reread(rgba).tolist() == [[[10, 20, 30], [255] * 3, [127] * 3]]
    for grey in (np.array([[7, 200]], "uint8"), np.array([[7, 200]], "uint16") * 257):
        assert reread(grey, transparency=int(grey[0, 0]))[..., 0].tolist() == [[255, 200]]


def test_colour_profiles(reread):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Exchanging two tags' names gives a profile whose first channel is blue and whose last is red.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    np.testing.assert_allclose(reread(RGB, icc_profile=swapped).astype(int), RGB[..., ::-1], atol=1)
    np.testing.assert_array_equal(reread(RGB, icc_profile=srgb), RGB)
    np.testing.assert_array_equal(reread(RGB, icc_profile=b"broken"), RGB)
    np.testing.assert_array_equal(reread(GREY, icc_profile=srgb), AS_GREY)


def test_an_unclear_range_is_refused(reread):
    with pytest.raises(ValueError, match="which is white is unclear"):
        reread(GREY.astype("float32"), "a.tiff")


def test_the_size_limit_is_ours_and_comes_before_decoding(tmp_path):
    with pytest.raises(ValueError, match="20000 x 10001 pixels, over the limit of 200 megapixels"):
        read_image(write_png(tmp_path / "a.png", 20_000, 10_001, 8, []))
    with pytest.raises(ValueError, match="truncated"):
        read_image(write_png(tmp_path / "a.png", 20_000, 10_000, 8, []))


def test_other_threads_keep_pillows_size_limit(reread, monkeypatch):
    limits, load = set(), ImageFile.ImageFile.load
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda self: limits.add(Image.MAX_IMAGE_PIXELS) or load(self)
    )
    np.testing.assert_array_equal(reread(RGB), RGB)
    assert limits == {10}


@pytest.mark.parametrize(("kept", "cause"), [(0, "known image format"), (120, "truncated")])
def test_a_damaged_file_is_named(tmp_path, kept, cause):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=rf"a\.png cannot be read: .*{cause}"):
        read_image(path)


def test_overlay_tints_and_outlines_only_the_mask():
    image, mask = np.full((5, 5, 3), 100, "uint8"), np.zeros((5, 5), bool)
    mask[1:4, 1:4] = True
    drawn = overlay(image, mask)
    assert drawn[2, :3].tolist() == [[100, 100, 100], [0, 140, 255], [50, 120, 177]]
    assert (image == 100).all()
    with pytest.raises(ValueError, match=r"\(5, 5\), got bool of shape \(4, 5\)"):
        overlay(image, mask[:4])
