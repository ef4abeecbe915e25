"""Decodes images to `[height, width, 3]` sRGB bytes, in their EXIF orientation."""

import io
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8
lazy import pillow_heif
lazy from PIL import Image, ImageCms, ImageOps, ImageSequence

from moejax.errors import MoejaxError

# Pillow's other formats include EPS, for which it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
_MAX_PIXELS = 1 << 26
# Further frames in the other formats are previews, depth maps or other sizes of one image.
_MULTI_FRAME_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")
_TIFF_SUBFILE_TYPE = 254  # its lowest bit marks a reduced-resolution copy
# Pillow's parsers raise all of these for corrupt files.
_PARSER_ERRORS = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)


def decode_image(file: BinaryIO, name: str) -> UInt8[np.ndarray, "height width 3"]:
    """Returns the pixels of the image in `file`, which error messages refer to as `name`."""
    pillow_heif.register_heif_opener()
    try:
        with Image.open(file, formats=_FORMATS) as image:
            _validate_size(image.width, image.height)
            _validate_single_frame(image, name)
            return validate_image(image)
    except Image.UnidentifiedImageError:
        raise MoejaxError(
            f"{name} is not an image in a supported format: {', '.join(_FORMATS)}"
        ) from None
    except (*_PARSER_ERRORS, Image.DecompressionBombError) as error:
        raise MoejaxError(f"cannot read {name} as an image: {error}") from error


def validate_image(image: Any) -> UInt8[np.ndarray, "height width 3"]:
    """Validates a Pillow image or a uint8 array, and returns its upright, opaque sRGB pixels."""
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
        if array.dtype != np.uint8 or not has_image_shape or not array.size:
            raise MoejaxError(
                "an image must be a file, a Pillow image or an array of uint8[height, width, 3], "
                f"not {array.dtype}{list(array.shape)}"
            )
        image = Image.fromarray(array)
    _validate_size(image.width, image.height)
    icc_profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise MoejaxError(
            "the image has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits"
        )
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit values instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    rgb_image = _convert_to_srgb(image, icc_profile)
    if image.has_transparency_data:  # transparent pixels are often black, which hides dark text
        alpha = image.convert("RGBA").getchannel("A")
        rgb_image = Image.composite(rgb_image, Image.new("RGB", image.size, "white"), alpha)
    return np.asarray(rgb_image)


def _validate_size(width: int, height: int) -> None:
    if not 0 < width * height <= _MAX_PIXELS:
        raise MoejaxError(
            f"the image has {width} x {height} pixels, and the limit is {_MAX_PIXELS:,}"
        )


def _validate_single_frame(image: Any, name: str) -> None:
    """Rejects an animation or a multi-page document, of which only one frame would be read."""
    if image.format not in _MULTI_FRAME_FORMATS:
        return
    for frame in ImageSequence.Iterator(image):
        is_thumbnail = image.format == "TIFF" and frame.getexif().get(_TIFF_SUBFILE_TYPE, 0) & 1
        if frame.tell() > 0 and not is_thumbnail:
            raise MoejaxError(
                f"{name} has {image.n_frames} frames or pages, and an image must have 1; "
                "pass the frames that you need as separate images"
            )
    image.seek(0)


def _convert_to_srgb(image: Any, icc_profile: bytes | None) -> Any:
    """Returns the color channels of `image` in sRGB, which the models were trained on."""
    color_mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    image = image.convert(color_mode)
    if not icc_profile:
        return image.convert("RGB")
    srgb = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        # A corrupt profile, or one of another color space, does not describe these pixels.
        return image.convert("RGB")


def resize_image(
    pixels: UInt8[np.ndarray, "old_height old_width 3"], height: int, width: int, resampling: str
) -> UInt8[np.ndarray, "height width 3"]:
    """Resizes `pixels` with the filter that `resampling` names in `Image.Resampling`."""
    _validate_size(width, height)
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling[resampling]))


def normalize_pixels(
    pixels: Shaped[Array, "*batch 3"], mean: Sequence[float], std: Sequence[float]
) -> Float[Array, "*batch 3"]:
    """Scales `pixels` from [0, 255] to [0, 1], and standardizes each color channel."""
    scaled = pixels.astype(jnp.float32) / 255
    return (scaled - np.array(mean, np.float32)) / np.array(std, np.float32)
