"""Image decoding: orientation, pixel formats, color profiles and multi-frame files."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

import moejax
from moejax.media.reader import read_media
from tests.support.family_cases import make_image
from tests.support.media import encode_image

EXIF_ORIENTATION = 0x0112
ROTATE_CLOCKWISE = 6
TIFF_SUBFILE_TYPE = 254


def build_swapped_profile():
    """Returns an ICC profile that is sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "BMP", "JPEG", "AVIF", "HEIF"])
def test_read_image_applies_exif_orientation(format):
    pillow_heif.register_heif_opener()
    expected = np.dstack(np.meshgrid(np.arange(48) * 5, np.arange(32) * 7, 99)).reshape(32, 48, 3)
    image = Image.fromarray(expected.astype(np.uint8))
    exif = Image.Exif()
    if format != "BMP":
        image = image.rotate(90, expand=True)
        exif[EXIF_ORIENTATION] = ROTATE_CLOCKWISE
    if format == "TIFF":
        content = encode_image(image, format, exif=exif)
    else:
        content = encode_image(image, format, exif=exif.tobytes(), quality=98, lossless=True)
    tolerance = 2 if format in ("JPEG", "AVIF", "HEIF") else 0
    assert np.abs(read_media("image", content) - expected).mean() <= tolerance


def test_read_image_converts_grayscale_16_bit_and_palette_to_rgb():
    gray = make_image()[..., 0]
    for image in (
        Image.fromarray(gray),
        Image.fromarray(gray.astype(np.uint16) * 257),
        Image.fromarray(gray).convert("P"),
    ):
        pixels = read_media("image", encode_image(image))
        np.testing.assert_array_equal(pixels, np.dstack([gray] * 3))


def test_read_image_composites_transparency_on_white():
    alpha = make_image()[..., 0]
    rgba = np.zeros((*alpha.shape, 4), np.uint8)
    rgba[..., 3] = alpha
    pixels = read_media("image", encode_image(Image.fromarray(rgba)))
    np.testing.assert_array_equal(pixels, np.dstack([255 - alpha] * 3))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_read_image_converts_color_profile_to_srgb(mode):
    image = Image.fromarray(make_image()).convert(mode)
    pixels = read_media("image", encode_image(image, icc_profile=build_swapped_profile()))
    expected = np.asarray(image.convert("RGB"))[..., ::-1]
    np.testing.assert_allclose(pixels.astype(int), expected, atol=1)


@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", b"corrupt"), ("L", build_swapped_profile())],
    ids=["corrupt", "other-color-space"],
)
def test_read_image_ignores_profile_that_cannot_describe_pixels(mode, profile):
    image = Image.fromarray(make_image()).convert(mode)
    pixels = read_media("image", encode_image(image, icc_profile=profile))
    np.testing.assert_array_equal(pixels, image.convert("RGB"))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_read_image_rejects_multiple_frames(format):
    first_frame = Image.fromarray(make_image())
    second_frame = Image.fromarray(255 - make_image())
    content = encode_image(first_frame, format, save_all=True, append_images=[second_frame])
    with pytest.raises(moejax.MoejaxError, match="has 2 frames or pages"):
        read_media("image", content)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["GIF", "TIFF"])
def test_read_image_reports_truncated_frames_as_moejax_error(format):
    first_frame = Image.fromarray(make_image()[:4, :4])
    second_frame = Image.fromarray(make_image()[4:8, :4])
    content = encode_image(first_frame, format, save_all=True, append_images=[second_frame])
    for length in range(len(content) - 60, len(content)):
        with pytest.raises(moejax.MoejaxError):
            read_media("image", content[:length])


def test_read_image_ignores_tiff_thumbnail():
    image = Image.fromarray(make_image())
    thumbnail = Image.fromarray(make_image()[::4, ::4])
    thumbnail.encoderinfo = {"tiffinfo": {TIFF_SUBFILE_TYPE: 1}}
    content = encode_image(image, "TIFF", save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(read_media("image", content), make_image())
