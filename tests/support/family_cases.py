"""The tiny checkpoint of each family and its inputs.

`tests/golden/generate_family_golden.py` writes the checkpoints and their expected outputs.
"""

import numpy as np

from tests.support.cases import DATA_DIRECTORY

FAMILIES_DIRECTORY = DATA_DIRECTORY / "families"
FAMILIES = [
    "gpt-oss",
    "granite",
    "north",
    "inkling",
    "moondream",
    "qwen3",
    "qwen3-moe",
    "qwen3-asr",
]
VARIANTS = ["north-nvfp4", "cohere2-defaults", "phi", "qwen3-moe-mixed"]
PHI_REPOSITORY = "microsoft/phi-1_5"
IMAGE_TOKEN_ID = 95
AUDIO_TOKEN_ID = 94
BOS_TOKEN_ID = 2
NUM_NEW_TOKENS = 12
GOLDEN_POSITIONS = np.s_[::-4]  # the positions whose logits are stored


def make_image():
    """Returns an image whose width is a multiple of the patch size, and whose height is not."""
    return np.random.RandomState(0).randint(256, size=(29, 36, 3)).astype(np.uint8)


def make_audio(seconds, sample_rate=16000):
    """Returns the sum of a chirp and a constant tone, with amplitude modulation."""
    times = np.arange(round(seconds * sample_rate)) / sample_rate
    chirp = np.sin(2 * np.pi * (200 + 150 * times) * times)
    tone = 0.3 * np.sin(2 * np.pi * 3000 * times)
    return (0.3 * (chirp + tone) * (1.1 + np.sin(7 * times))).astype(np.float32)


def make_media_inputs(name):
    """Returns the `image` and `audio` keyword arguments for the family `name`.

    The inputs of both Inkling encoders and of the Qwen3-ASR encoder span several chunks.
    """
    noise = 0.01 * np.random.RandomState(1).randn(150_001).astype(np.float32)
    return {
        "inkling": {"image": make_image(), "audio": make_audio(0.63) + noise[:10_080]},
        "moondream": {"image": make_image()},
        "qwen3-asr": {"audio": make_audio(150_001 / 16000) + noise},
    }.get(name, {})


def make_prompt(num_image_tokens=0, num_audio_tokens=0, seed=0):
    """Returns random token ids with the specified number of placeholders for each modality."""
    text_tokens = np.random.RandomState(seed).randint(3, 90, size=29).tolist()
    return [
        BOS_TOKEN_ID,
        *[IMAGE_TOKEN_ID] * num_image_tokens,
        *text_tokens[:4],
        *[AUDIO_TOKEN_ID] * num_audio_tokens,
        *text_tokens[4:],
    ]
