"""The tiny model and config of each family, and the outputs that transformers computed for it."""

import functools
import json
import shutil

import numpy as np

import moejax
from moejax.loading.model_checkpoint import parse_config, read_config, read_hf_config
from tests.support.config_cases import read_family_config
from tests.support.family_cases import FAMILIES_DIRECTORY, NUM_NEW_TOKENS

FAMILY_GOLDEN = np.load(FAMILIES_DIRECTORY / "expected.npz")
GREEDY_OPTIONS = {"max_tokens": NUM_NEW_TOKENS, "ignore_eos": True}
SINGLE_DEVICE_OPTIONS = {"mesh": "data=1", "dtype": "float32"}


@functools.cache
def load_family_model(name):
    """Returns a model that all tests share, so a test must not modify it."""
    return moejax.load(FAMILIES_DIRECTORY / name, **SINGLE_DEVICE_OPTIONS)


def get_golden_prompt(name):
    return FAMILY_GOLDEN[f"{name}/prompt"].tolist()


def get_golden_greedy_tokens(name):
    return FAMILY_GOLDEN[f"{name}/greedy"].tolist()


def parse_edited_config(name, changes):
    """Returns the family's config after `changes` replace top-level keys of its `config.json`."""
    return parse_config(read_hf_config(read_family_config(name) | changes))


def read_config_with_processor(directory, name, processor_config):
    """Writes the family's `config.json` and `processor_config` to `directory`, and reads them."""
    shutil.copy(FAMILIES_DIRECTORY / name / "config.json", directory)
    (directory / "processor_config.json").write_text(json.dumps(processor_config))
    return read_config(directory)
