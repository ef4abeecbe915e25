"""The keys of a DFlash draft's `config.json` are applied or rejected by name."""

import numpy as np
import pytest

import moejax
from moejax.models.dflash import DFlashConfig
from tests.support.config_cases import DRAFT_CASES, GOLDEN_FILE
from tests.support.draft_cases import (
    ANCHOR_TOKEN_ID,
    DRAFT_CONFIGS,
    PROMPT,
    write_draft,
    write_target,
)
from tests.support.generation import compute_draft_logits
from tests.support.helpers import edit_json

CONFIG_GOLDEN = np.load(GOLDEN_FILE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_embedding_scale": 8.0}, "input_embedding_scale=8.0"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"layer_types": ["linear_attention"] * 2}, "unknown layer type 'linear_attention'"),
        (DRAFT_CASES["non-causal"] | {"sliding_window": 4}, "at least block_size=8"),
    ],
)
def test_unsupported_draft_keys_are_rejected(changes, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        DFlashConfig.from_dict(DRAFT_CONFIGS["z-lab"] | changes)


@pytest.mark.slow
@pytest.mark.parametrize("case", DRAFT_CASES)
def test_draft_attention_masks_give_logits_of_z_lab(tmp_path, case):
    draft_directory = write_draft("z-lab", tmp_path / "draft")
    edit_json(draft_directory / "config.json", lambda config: config.update(DRAFT_CASES[case]))
    options = {"mesh": "data=1", "dtype": "float32", "chunk_size": 16}
    engine = moejax.Engine.load(write_target(tmp_path / "target"), draft=draft_directory, **options)
    engine.generate([PROMPT], max_tokens=1)
    logits = compute_draft_logits(engine, PROMPT, ANCHOR_TOKEN_ID)
    np.testing.assert_allclose(logits, CONFIG_GOLDEN[f"draft/{case}"], atol=1e-4)
