"""Config edits whose expected values `generate_config_golden.py` computes, and their inputs."""

import json

import numpy as np

from tests.support.cases import DATA_DIRECTORY
from tests.support.family_cases import FAMILIES_DIRECTORY

GOLDEN_FILE = DATA_DIRECTORY / "config_keys.npz"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_theta": 1e6}
# For each case: the keys that replace Qwen3's, and the equivalent `rope_parameters` block.
ROPE_CASES = {
    "scaling-beside-parameters": ({"rope_scaling": YARN}, YARN | THETA),
    # moejax 0.1 saved the previous case with the class default at the top level.
    "default-top-level-theta": ({"rope_scaling": YARN, "rope_theta": 10000.0}, YARN | THETA),
    "split-yarn-keys": (
        {"rope_scaling": YARN, "rope_parameters": YARN | THETA | {"beta_fast": 4.0}},
        YARN | THETA | {"beta_fast": 4.0},
    ),
    # DeepSeek-R1-0528-Qwen3-8B's value, which cancels the default attention scaling in vLLM.
    "attn-factor": (
        {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
        YARN | THETA | {"attention_factor": 1.0},
    ),
    "attention-factor": (
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        YARN | THETA | {"attention_factor": 1.5},
    ),
    "null-truncate": (
        {"rope_scaling": YARN | {"truncate": None}},
        YARN | THETA | {"truncate": False},
    ),
    "linear": (
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_type": "linear", "factor": 4.0} | THETA,
    ),
    "per-layer-type": ({"rope_parameters": {"full_attention": YARN | THETA}}, YARN | THETA),
    "no-effect-keys": (
        {"rope_scaling": {"type": "default", "mrope_section": [4, 2, 2], "interleaved": True}},
        {"rope_type": "default"} | THETA,
    ),
}
GGUF_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}
DEFAULT_ATTENTION_SCALING = 1.1386294  # for a factor of 4
# Pairs of a case above and GGUF keys that mean the same.
GGUF_ROPE_CASES = [
    ("scaling-beside-parameters", GGUF_YARN),
    (
        "scaling-beside-parameters",
        GGUF_YARN | {"rope.scaling.yarn_attn_factor": DEFAULT_ATTENTION_SCALING},
    ),
    ("split-yarn-keys", GGUF_YARN | {"rope.scaling.yarn_beta_fast": 4.0}),
    ("attn-factor", GGUF_YARN | {"rope.scaling.yarn_attn_factor": 0.8782488562869419}),
    ("attention-factor", GGUF_YARN | {"rope.scaling.attn_factor": 1.5 / DEFAULT_ATTENTION_SCALING}),
    ("null-truncate", GGUF_YARN | {"rope.scaling.yarn_truncate": False}),
    ("linear", {"rope.scaling.factor": 4.0}),
    ("linear", {"rope.scale_linear": 4.0}),
    ("no-effect-keys", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
]
ACTIVATION_INPUTS = np.linspace(-4, 4, 17, dtype=np.float32)
DMEL_RANGE = {"dmel_min_value": -4.0, "dmel_max_value": 0.5}
# Pairs of `rescale_image_frac` and `rescale_image_max_upscaled_long_edge`.
RESCALE_CASES = [(2.0, None), (2.0, 50), (2.0, 20), (0.5, 2048)]
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
# Keys that are added to the z-lab draft of `tests/support/draft_cases.py`.
DRAFT_CASES = {
    "sliding": _SLIDING | {"use_sliding_window": True},
    "non-causal": _SLIDING | {"use_sliding_window": True, "is_causal": False},
    "causal-without-window": _SLIDING | {"is_causal": True},
}


def read_family_config(name):
    return json.loads((FAMILIES_DIRECTORY / name / "config.json").read_text())
