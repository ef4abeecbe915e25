"""Qwen3 and Qwen3-MoE: a stored tied head, GGUF files, dense models and the tokenizer's files."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import moejax
from moejax.loading.tokenizer import load_tokenizer
from tests.support.config_cases import read_family_config
from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.family_models import SINGLE_DEVICE_OPTIONS, get_golden_prompt, load_family_model
from tests.support.helpers import assert_trees_equal, edit_safetensors
from tests.support.writers import finish_gguf


def convert_to_gguf(name, path):
    """Writes a family's checkpoint to `path`, with the gguf package's keys and tensor names."""
    is_moe = name == "qwen3-moe"
    architecture = gguf.MODEL_ARCH.QWEN3MOE if is_moe else gguf.MODEL_ARCH.QWEN3
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(2)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_key_length(16)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_context_length(read_family_config(name)["max_position_embeddings"])
    if is_moe:
        writer.add_expert_count(4)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(24)

    name_map = gguf.get_tensor_name_map(architecture, 2)
    tensors = load_file(FAMILIES_DIRECTORY / name / "model.safetensors")
    for key, tensor in tensors.items():
        if ".experts.0." in key:
            expert_keys = [key.replace(".experts.0.", f".experts.{index}.") for index in range(4)]
            tensor = np.stack([tensors[expert_key] for expert_key in expert_keys])
        elif ".experts." in key:
            continue
        gguf_name = name_map.get_name(key.replace(".experts.0.", ".experts."), [".weight"])
        writer.add_tensor(gguf_name, tensor.astype("f4"))
    finish_gguf(writer)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_gguf_logits_equal_safetensors_logits(tmp_path, name):
    convert_to_gguf(name, tmp_path / "model.gguf")
    model = moejax.load(tmp_path / "model.gguf", **SINGLE_DEVICE_OPTIONS)
    tokens = [get_golden_prompt(name)]
    assert_trees_equal(model(tokens), load_family_model(name)(tokens))


def test_stored_head_is_used_although_config_ties_it(copy_checkpoint):
    def add_negated_head(tensors):
        tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]

    directory = copy_checkpoint("qwen3")
    edit_safetensors(directory, add_negated_head)
    model = moejax.load(directory, **SINGLE_DEVICE_OPTIONS)
    tokens = [get_golden_prompt("qwen3")]
    np.testing.assert_allclose(model(tokens), -load_family_model("qwen3")(tokens), atol=1e-4)


def test_dense_model_has_no_experts_to_mask_or_router_to_adapt():
    model = load_family_model("qwen3")
    with pytest.raises(moejax.MoejaxError, match="the model is dense"):
        moejax.mask_experts(model, None, 1)
    with pytest.raises(moejax.MoejaxError, match="the target 'router' matches nothing"):
        moejax.add_lora(model, "router")


def test_tokenizer_from_vocabulary_and_merges_matches_transformers(tmp_path):
    golden = json.loads((FAMILIES_DIRECTORY / "qwen2-tokenizer.json").read_text())
    for file_name, content in golden["files"].items():
        (tmp_path / file_name).write_text(content)
    assert load_tokenizer(tmp_path).encode(golden["text"]) == golden["ids"]
