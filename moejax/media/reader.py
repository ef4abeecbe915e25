"""Reads an image or an audio clip from a path, from bytes or from a decoded value."""

import io
import os
from typing import Any

import numpy as np

from moejax.errors import MoejaxError, require_extra
from moejax.files.paths import parse_local_path
from moejax.media.audio import decode_audio, validate_audio
from moejax.media.image import decode_image, validate_image

MODALITIES = ("image", "audio")
_DECODERS = {"image": decode_image, "audio": decode_audio}
_VALIDATORS = {"image": validate_image, "audio": validate_audio}


def read_media(modality: str, source: Any) -> np.ndarray:
    """Returns the pixels or the samples of `source`.

    Args:
        modality: `"image"` or `"audio"`.
        source: A local path, the bytes of a file, or a decoded value: a Pillow image or a uint8
            array for an image, and mono float samples at 16 kHz for audio.

    Returns:
        uint8 `[height, width, 3]` for an image, and float32 `[num_samples]` for audio.

    Raises:
        MoejaxError: If `source` is unreadable or invalid, or the modality's extra is not installed.
    """
    is_path = isinstance(source, str | os.PathLike)
    name = str(source) if is_path else f"the {modality} input"
    try:
        if is_path:
            source = parse_local_path(source).read_bytes()
        with require_extra(modality):
            if isinstance(source, bytes):
                return _DECODERS[modality](io.BytesIO(source), name)
            return _VALIDATORS[modality](source)
    except OSError as error:
        raise MoejaxError(f"cannot read {name}: {error.strerror or error}") from error
