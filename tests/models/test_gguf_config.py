"""GGUF keys are applied with llama.cpp's meaning and defaults, or rejected by name."""

import shutil

import gguf
import numpy as np
import pytest

import moejax
from moejax.cli.main import main
from moejax.loading.model_checkpoint import parse_config, read_config
from moejax.models.config_conversion import convert_gguf_config
from tests.support.config_cases import GGUF_ROPE_CASES, GGUF_YARN, GOLDEN_FILE
from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.writers import write_gguf_keys, write_qwen3_gguf

CONFIG_GOLDEN = np.load(GOLDEN_FILE)
ARCHITECTURES = ["gpt-oss", "granitemoe", "phi2", "qwen3", "qwen3moe"]
SIZES = {
    "block_count": 4,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 32,
    "expert_feed_forward_length": 32,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "expert_count": 4,
    "expert_used_count": 2,
}
SHAPES = {"token_embd.weight": (96, 64), "output.weight": (96, 64)}


def parse_metadata(architecture, keys, unprefixed_keys=None):
    metadata = {f"{architecture}.{key}": value for key, value in (SIZES | keys).items()}
    metadata |= {"general.architecture": architecture, **(unprefixed_keys or {})}
    return parse_config(convert_gguf_config(metadata, SHAPES))


def read_with_projector_keys(directory, changes):
    """Returns moondream's config after `changes` to its projector's keys. None removes a key."""
    shutil.copy(FAMILIES_DIRECTORY / "moondream" / "text.gguf", directory)
    reader = gguf.GGUFReader(FAMILIES_DIRECTORY / "moondream" / "mmproj.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith("clip")}
    keys = {key: value for key, value in (keys | changes).items() if value is not None}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    write_gguf_keys(directory / "mmproj.gguf", "clip", keys, tensors)
    return read_config(directory / "text.gguf")


@pytest.mark.parametrize(("case", "keys"), GGUF_ROPE_CASES)
def test_rope_keys_give_frequencies_of_transformers(tmp_path, case, keys):
    source = write_qwen3_gguf(FAMILIES_DIRECTORY / "qwen3", tmp_path / "model.gguf", keys)
    rope = read_config(source).rope
    np.testing.assert_allclose(
        rope.compute_inv_freq(16), CONFIG_GOLDEN[f"rope/{case}/frequencies"], rtol=1e-6
    )
    attention_scaling = rope.yarn.attention_scaling if rope.yarn else 1
    assert attention_scaling == pytest.approx(CONFIG_GOLDEN[f"rope/{case}/amplitude"])


def test_convert_saves_applied_rope_keys(tmp_path):
    keys = GGUF_YARN | {"rope.scaling.attn_factor": 1.5, "rope.scaling.yarn_truncate": False}
    source = write_qwen3_gguf(FAMILIES_DIRECTORY / "qwen3", tmp_path / "model.gguf", keys)
    assert main(["convert", str(source), str(tmp_path / "out"), "--format=safetensors"]) == 0
    assert read_config(tmp_path / "out") == read_config(source)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("attention.clamp_kqv", 8.0),
        ("attention.value_length", 8),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
        ("expert_gating_func", 2),
        ("expert_group_count", 2),
        ("expert_weights_norm", False),
        ("expert_weights_scale", 2.5),
        ("swiglu_clamp_exp", [3.0] * 4),
        ("rope.freq_base_swa", 500.0),
        ("rope.scaling.attn_factor", 1.2),
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.yarn_ext_factor", 0.5),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("key_of_a_later_version", 1),
    ],
)
def test_unsupported_key_is_rejected_for_every_architecture(architecture, key, value):
    with pytest.raises(moejax.MoejaxError, match=f"GGUF key {architecture}.{key}="):
        parse_metadata(architecture, {key: value})


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("qwen3", GGUF_YARN | {"rope.scaling.yarn_attn_factor": 1.5}, "factor=1.5 is ambiguous"),
        ("qwen3", {"rope.dimension_count": 8}, "dimension_count=8 is not supported; accepted: 16"),
        ("qwen3", {"attention.sliding_window": 8}, "sliding_window=8"),
        ("qwen3", {"attention.scale": 0.5}, "attention.scale=0.5"),
        ("granitemoe", {"rope.scaling.finetuned": False}, "finetuned=False"),
        ("phi2", {"use_parallel_residual": False}, "use_parallel_residual=False"),
        ("phi2", {"attention.head_count": 0}, "attention.head_count must be an integer"),
    ],
)
def test_key_is_rejected_for_one_architecture(architecture, keys, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        parse_metadata(architecture, keys)


def test_hadamard_rotated_weights_are_rejected():
    with pytest.raises(moejax.MoejaxError, match="prism.hadamard.version=1"):
        parse_metadata("qwen3", {}, {"prism.hadamard.version": 1})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_neutral_keys_of_published_files_are_accepted(architecture):
    keys = {
        "vocab_size": 96,
        "attention.key_length": 16,
        "attention.value_length": 16,
        "rope.dimension_count": 16,
        "expert_shared_feed_forward_length": 0,
        "expert_group_count": 0,
        "expert_group_used_count": 0,
        "pooling_type": 3,
    }
    assert parse_metadata(architecture, keys) == parse_metadata(architecture, {})


def test_absent_keys_have_defaults_of_llama_cpp():
    rope = parse_metadata("gpt-oss", {}).rope
    assert (rope.theta, rope.yarn) == (10000, None)
    assert parse_metadata("phi2", {}).rope.get_rotary_dim(16) == 16
    granite = parse_metadata("granitemoe", {"residual_scale": 0.0})
    assert (granite.attention_multiplier, granite.residual_multiplier) == (0.25, 1)
    yarn_keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4}
    yarn = parse_metadata("qwen3", yarn_keys).rope.yarn
    assert yarn.original_max_position_embeddings == 256


def test_gpt_oss_truncates_yarn_bounds_only_if_key_is_true():
    assert not parse_metadata("gpt-oss", GGUF_YARN).rope.yarn.truncate
    keys = GGUF_YARN | {"rope.scaling.yarn_truncate": True}
    assert parse_metadata("gpt-oss", keys).rope.yarn.truncate


@pytest.mark.parametrize(
    ("pattern", "expected_windows"),
    [
        (0, [8, 8, 8, 8]),
        (1, [None] * 4),
        (3, [8, 8, None, 8]),
        ([False, True, True, False], [None, 8, 8, None]),
    ],
)
def test_sliding_window_pattern_selects_layers(pattern, expected_windows):
    keys = {"attention.sliding_window": 8, "attention.sliding_window_pattern": pattern}
    config = parse_metadata("gpt-oss", keys)
    assert [config.get_sliding_window(index) for index in range(4)] == expected_windows


@pytest.mark.parametrize(
    ("changes", "expected_activation"),
    [
        ({"clip.has_text_encoder": False, "clip.vision.projection_dim": 256}, "gelu_pytorch_tanh"),
        ({"clip.use_gelu": False}, "quick_gelu"),
        ({"clip.use_gelu": None, "clip.use_silu": True}, "silu"),
    ],
)
def test_projector_keys_select_activation(tmp_path, changes, expected_activation):
    config = read_with_projector_keys(tmp_path, changes)
    assert config.vision_config.hidden_act == expected_activation


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("clip.use_silu", True),
        ("clip.vision.feature_layer", [1]),
        ("clip.vision.image_grid_pinpoints", [42, 84]),
        ("clip.vision.mm_patch_merge_type", "spatial_unpad"),
    ],
)
def test_unsupported_projector_key_is_rejected(tmp_path, key, value):
    with pytest.raises(moejax.MoejaxError, match=f"GGUF key {key}="):
        read_with_projector_keys(tmp_path, {key: value})


def test_file_with_unsupported_key_can_be_inspected_or_given_a_config(tmp_path, capsys):
    file = write_qwen3_gguf(
        FAMILIES_DIRECTORY / "qwen3", tmp_path / "model.gguf", {"attention.causal": False}
    )
    assert main(["inspect", str(file)]) == 0
    assert "cannot run it: GGUF key qwen3.attention.causal=False" in capsys.readouterr().out
    model = moejax.load(file, config=FAMILIES_DIRECTORY / "qwen3" / "config.json", mesh="data=1")
    assert model.config == read_config(FAMILIES_DIRECTORY / "qwen3")


def test_end_of_turn_and_end_of_message_tokens_stop_generation():
    token_ids = {"eos": 3, "eot": 5, "eom": 8}
    keys = {f"tokenizer.ggml.{name}_token_id": value for name, value in token_ids.items()}
    assert parse_metadata("qwen3", {}, keys).stop_tokens == {3, 5, 8}
