"""Errors for inputs that are not valid images or audio."""

import numpy as np
import pytest
from PIL import Image

import moejax
from moejax.media.reader import read_media
from tests.support.family_cases import make_image
from tests.support.helpers import run_python
from tests.support.media import encode_audio, encode_image

PNG_BYTES = encode_image(Image.fromarray(make_image()))


@pytest.mark.parametrize(
    ("modality", "source", "expected_message"),
    [
        ("image", "absent.png", "cannot read absent.png: No such file"),
        ("image", b"text", "is not an image in a supported format"),
        ("image", PNG_BYTES[:900], "cannot read the image input as an image"),
        ("image", encode_image(Image.new("1", (9000, 9000))), "9000 x 9000 pixels"),
        ("image", encode_image(Image.new("F", (9, 9)), "TIFF"), "32-bit pixels"),
        ("image", np.zeros((3, 8, 8)), r"not float64\[3, 8, 8\]"),
        ("audio", b"text", "cannot read the audio input as audio"),
        ("audio", b"", "cannot read the audio input as audio"),
        ("audio", PNG_BYTES, "has no audio stream"),
        ("audio", encode_audio([np.zeros(99)], 8, "pcm_s16le", "wav"), "sample rate of 8 Hz"),
        ("audio", np.zeros((2, 100)), "1-dimensional float array"),
        ("audio", np.array([np.nan]), "non-finite samples"),
        ("audio", np.zeros(3601 * 16000, np.float16), "longer than 3600 seconds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_media_rejects_invalid_source(modality, source, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        read_media(modality, source)


def test_read_media_names_packages_of_missing_extra():
    code = """
import sys
import moejax
from moejax.media.reader import MODALITIES, read_media

sys.modules.update(av=None, PIL=None, pillow_heif=None)
for modality in MODALITIES:
    try:
        read_media(modality, b"")
    except moejax.MoejaxError as error:
        print(error)
"""
    stdout = run_python("-c", code).stdout
    assert "pip install pillow pillow-heif" in stdout
    assert "pip install av" in stdout
