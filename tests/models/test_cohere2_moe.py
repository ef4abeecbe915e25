"""North Mini Code: experts that are stored separately, NVFP4, dense layers and a DFlash draft."""

import numpy as np
import pytest

import moejax
from moejax.loading.abstract import get_quantized_weights
from tests.support.draft_cases import write_draft
from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.family_models import (
    GREEDY_OPTIONS,
    SINGLE_DEVICE_OPTIONS,
    get_golden_greedy_tokens,
    get_golden_prompt,
    load_family_model,
)
from tests.support.helpers import edit_safetensors

EXPERTS_PREFIX = "model.layers.1.mlp.experts"
EXPERT_WEIGHT_NAME = f"{EXPERTS_PREFIX}.2.up_proj.weight"


def remove_expert_weight(tensors):
    del tensors[EXPERT_WEIGHT_NAME]


def truncate_expert_weight(tensors):
    tensors[EXPERT_WEIGHT_NAME] = tensors[EXPERT_WEIGHT_NAME][:8]


def add_expert_biases(tensors):
    """Adds a bias to each of the four experts. Only the last one is nonzero."""
    bias = tensors[EXPERT_WEIGHT_NAME][:, 0].copy()
    for expert_index in range(3):
        tensors[f"{EXPERTS_PREFIX}.{expert_index}.up_proj.bias"] = np.zeros_like(bias)
    tensors[f"{EXPERTS_PREFIX}.3.up_proj.bias"] = bias


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (remove_expert_weight, r"missing tensor \(model.layers.1.mlp.experts.2.up_proj"),
        (truncate_expert_weight, "experts.2.up_proj.weight differs from expert 0 in shape"),
        (add_expert_biases, r"1 extra tensor \(model.layers.1.mlp.experts.up_proj.bias"),
    ],
)
def test_load_rejects_inconsistent_per_expert_tensors(copy_checkpoint, edit, message):
    directory = copy_checkpoint("north")
    edit_safetensors(directory, edit)
    with pytest.raises(moejax.MoejaxError, match=message):
        moejax.load(directory)


@pytest.mark.slow
def test_nvfp4_model_with_dflash_draft_matches_transformers(tmp_path, force_speculation):
    draft_directory = write_draft("reduced", tmp_path, hidden_size=32)
    engine = moejax.Engine.load(
        FAMILIES_DIRECTORY / "north-nvfp4", draft=draft_directory, **SINGLE_DEVICE_OPTIONS
    )
    schemes = [str(weight.scheme) for weight in get_quantized_weights(engine.model).values()]
    assert schemes == ["nvfp4"] * 6
    [completion] = engine.generate([get_golden_prompt("north-nvfp4")], **GREEDY_OPTIONS)
    assert completion.tokens == get_golden_greedy_tokens("north-nvfp4")
    assert engine.statistics.drafted > 20


def test_dense_layer_has_no_experts_to_trace_or_mask():
    model = load_family_model("north")
    trace = moejax.trace(moejax.mask_experts(model, None, 0), [get_golden_prompt("north")])
    assert list(trace.experts) == [1, 2]
    with pytest.raises(moejax.MoejaxError, match="layer 0 is dense"):
        moejax.mask_experts(model, 0, 1)
