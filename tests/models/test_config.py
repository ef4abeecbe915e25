"""Keys of `config.json` and of processor configs are applied or rejected by name."""

import json

import numpy as np
import pytest

import moejax
from moejax.loading.model_checkpoint import parse_config, read_hf_config
from tests.support.config_cases import GOLDEN_FILE, ROPE_CASES, YARN, read_family_config
from tests.support.family_models import parse_edited_config, read_config_with_processor
from tests.support.helpers import edit_json

CONFIG_GOLDEN = np.load(GOLDEN_FILE)
INT8 = {"num_bits": 8, "type": "int"}


def build_transform(location):
    group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return {"transform_config": {"config_groups": {"R1": group}}}


def test_config_round_trips_through_json():
    for config in (moejax.GptOssConfig.tiny(eos_token_id=3), moejax.GraniteMoeConfig.tiny()):
        assert type(config).from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_config_converts_values_to_hashable_python_types():
    config = moejax.Qwen3MoeConfig.tiny(
        vocab_size=np.int64(256), mlp_only_layers=[np.int32(1)], decoder_sparse_step=True
    )
    expected = moejax.Qwen3MoeConfig.tiny(vocab_size=256, mlp_only_layers=(1,))
    assert hash(config) == hash(expected)
    assert json.dumps(config.to_dict()) == json.dumps(expected.to_dict())


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("north", {"num_shared_experts": 1}, "num_shared_experts=1 is not supported"),
        ("north", {"num_experts": None}, "missing the required keys num_experts"),
        ("north", {"mlp_layer_types": ["dense"]}, "mlp_layer_types must list 3 layers"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=True is not supported"),
        ("qwen3-moe", {"mlp_only_layers": 0}, "mlp_only_layers must be a list"),
        ("qwen3-asr", {"audio_config": {"d_model": "wide"}}, "d_model must be an integer >= 1"),
        ("qwen3-asr", {"text_config": [1]}, "text_config must be an object"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm=True is not supported"),
        ("inkling", {"vision_config": {"patch_size": 4, "n_layers": 9}}, "at most 3 layers"),
    ],
)
def test_load_rejects_invalid_config(copy_checkpoint, family, changes, message):
    directory = copy_checkpoint(family)
    edit_json(directory / "config.json", lambda config: config.update(changes))
    with pytest.raises(moejax.MoejaxError, match=message):
        moejax.load(directory)


@pytest.mark.parametrize("case", ROPE_CASES)
def test_rope_keys_give_frequencies_of_transformers(case):
    changes, _ = ROPE_CASES[case]
    config = parse_edited_config("qwen3", changes)
    expected = CONFIG_GOLDEN[f"rope/{case}/frequencies"]
    np.testing.assert_allclose(config.rope.compute_inv_freq(16), expected, rtol=1e-6)
    attention_scaling = config.rope.yarn.attention_scaling if config.rope.yarn else 1
    assert attention_scaling == pytest.approx(CONFIG_GOLDEN[f"rope/{case}/amplitude"])
    assert parse_config(read_family_config("qwen3") | changes) == config
    assert parse_config(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 5e6}, "rope_theta is 5000000.0 in the top level and 1000000.0 in rope_p"),
        ({"rope_scaling": YARN | {"rope_theta": 5e6}}, "rope_theta is .* in rope_scaling"),
        ({"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 8}}, "factor is 4.0 in"),
        ({"rope_parameters": YARN, "rope_scaling": {"type": "default"}}, "rope_type is 'yarn'"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "rope_type is 'linear' in rope_scaling.type"),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 32}, "embeddings is 32 in"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0}}, "extrapolation_factor is not sup"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is not"),
        ({"rope_scaling": YARN | {"attn_factor": 2, "attention_factor": 2}}, "both attn_factor"),
        ({"rope_scaling": YARN | {"attn_factor": "2"}}, "attn_factor must be a number > 0"),
        ({"rope_scaling": {"attention_factor": 2}}, "attention_factor=2, but no rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "'linear' and no factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "theta must be a number > 0"),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": {}}}, "differs between"),
    ],
)
def test_rope_keys_that_conflict_or_are_unsupported_are_rejected(changes, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        parse_edited_config("qwen3", changes)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"is_causal": False}, "is_causal=False"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, r"layer_types=\['sliding"),
        ("qwen3", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config="),
        ("qwen3-moe", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen3-moe", {"num_experts": 8}, "num_local_experts=4 and num_experts=8"),
        ("granite", {"sliding_window": 8}, "sliding_window=8"),
        ("gpt-oss", {"sliding_window": None}, "sliding_window is null"),
        ("north", {"sliding_window": None}, "sliding_window is null"),
        ("gpt-oss", {"experts_per_token": 3}, "experts_per_token=3"),
        ("gpt-oss", {"mlp_activations_limit": 5.0}, "mlp_activations_limit=5.0"),
        ("gpt-oss", {"initial_context_length": 2048}, "initial_context_length=2048"),
        ("gpt-oss", {"_external_rope_config_kwargs": {"rope_type": "llama3"}}, "_external_rope"),
        ("phi", {"rotary_dim": 8}, "rotary_dim=8 contradicts partial_rotary_factor=0.4"),
        ("inkling", {"embedding_multiplier": 2.0}, "and embedding_multiplier=2.0"),
        ("inkling", {"use_embed_norm": False}, "use_embed_norm=False"),
        ("inkling", {"mtp_config": {"chain_hidden_post_norm": True}}, "chain_hidden_post_norm="),
        ("inkling", {"audio_config": {"audio_mode": "flow"}}, "audio_mode='flow'"),
        ("inkling", {"audio_config": {"dmel_min_value": 3}}, "dmel_min_value=3 must be less"),
    ],
)
def test_model_keys_that_conflict_or_are_unsupported_are_rejected(family, changes, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        parse_edited_config(family, changes)


def test_transform_of_activations_is_rejected():
    with pytest.raises(moejax.MoejaxError, match="R1 transforms activations at location='input'"):
        parse_edited_config("qwen3", {"quantization_config": build_transform("input")})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"quantization_config": build_transform("weight_input")}),
        ("qwen3", {"quantization_config": {"config_groups": {"W4A16": ["Linear"]}}}),
        ("qwen3", {"quantization_config": {"config_groups": {"g": {"input_activations": INT8}}}}),
        ("qwen3", {"quantization_config": {"kv_cache_scheme": INT8}}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": None, "is_causal": True}),
        ("gpt-oss", {"experts_per_token": 4, "initial_context_length": 4096}),
        ("phi", {"rotary_dim": 4}),
    ],
)
def test_keys_that_change_nothing_are_accepted(family, changes):
    assert parse_edited_config(family, changes) == parse_edited_config(family, {})


def test_original_config_has_defaults_of_openai():
    hf_config = read_family_config("gpt-oss")
    original = {key: value for key, value in hf_config.items() if isinstance(value, int)}
    original["num_experts"] = original.pop("num_local_experts")
    original["experts_per_token"] = original.pop("num_experts_per_tok")
    yarn = parse_config(read_hf_config(original | {"rope_ntk_beta": 16})).rope.yarn
    assert (yarn.factor, yarn.beta_fast, yarn.truncate) == (32, 16, False)
    with pytest.raises(moejax.MoejaxError, match="rope_scaling is .* in OpenAI's keys"):
        read_hf_config(original | {"rope_scaling": YARN})


def test_encoder_aliases_set_their_fields():
    config = parse_edited_config("qwen3-asr", {"audio_config": {"num_attention_heads": 4}})
    assert config.audio_config.encoder_attention_heads == 4


@pytest.mark.parametrize(
    ("family", "processor", "message"),
    [
        ("inkling", {"num_dmel_bins": 32}, "num_dmel_bins=32 is not supported; accepted: 16"),
        ("inkling", {"image_processor": {"do_normalize": False}}, "do_normalize=False"),
        ("inkling", {"feature_extractor": {"audio_token_duration_s": 0.1}}, "duration_s=0.1"),
        ("qwen3-asr", {"feature_extractor": {"hop_length": 320}}, "hop_length=320"),
        ("qwen3-asr", {"sampling_rate": 8000}, "sampling_rate=8000"),
        ("qwen3-asr", {"dither": 0.1}, "dither=0.1"),
    ],
)
def test_unsupported_processor_keys_are_rejected(tmp_path, family, processor, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        read_config_with_processor(tmp_path, family, processor)
