"""Checks moejax's config keys against those that the installed transformers defines and reads."""

import copy
import dataclasses
import inspect
import json
import re

import numpy as np
import pytest

import moejax
from moejax.loading.model_checkpoint import parse_config
from moejax.models.config_conversion import add_processor_keys
from tests.support.config_cases import GGUF_ROPE_CASES, ROPE_CASES, YARN, read_family_config
from tests.support.family_cases import FAMILIES_DIRECTORY, make_prompt
from tests.support.helpers import edit_json
from tests.support.writers import write_qwen3_gguf

pytestmark = pytest.mark.peers

# These describe the file, select outputs or an implementation, or affect only initialization,
# transformers' training, padding or a classification head.
COMMON_NO_EFFECT_KEYS = {
    *("architectures", "transformers_version", "dtype", "use_cache", "return_dict"),
    *("output_hidden_states", "output_router_logits", "chunk_size_feed_forward"),
    *("is_encoder_decoder", "_attn_implementation", "id2label", "label2id", "problem_type"),
    *("initializer_range", "router_aux_loss_coef", "pad_token_id", "bos_token_id"),
    *("attention_dropout", "activation_dropout", "dropout", "embd_pdrop", "resid_pdrop"),
}
# By config class, further keys with no effect.
NO_EFFECT_KEYS = {
    "GptOssConfig": {"hidden_act"},  # the modeling code does not read it
    # The first needs shared experts, and the second an absent `rms_norm_eps`.
    "Cohere2MoeConfig": {"shared_expert_combination_strategy", "layer_norm_eps"},
    "Qwen3Config": {"sliding_window", "max_window_layers"},  # they need `use_sliding_window`
    "Qwen3MoeConfig": {"sliding_window"},
    # The forced aligner's keys.
    "Qwen3ASRConfig": {"timestamp_token_id", "token_classification_bias"},
    # Not used; the length of a table of sinusoids; a shape that the tensors must have.
    "Qwen3ASREncoderConfig": {"scale_embedding", "max_position_embeddings", "output_dim"},
    # The chat template writes these tokens.
    "InklingConfig": {"image_bos_token_id", "audio_bos_token_id"},
    # The modeling code does not read the rest, or overwrites them with the text model's size.
    "InklingTextConfig": {"rms_norm_eps_moe_gate"},
    "InklingAudioConfig": {"rms_norm_eps", "hidden_size", "text_hidden_size"},
    "InklingVisionConfig": {
        *("rms_norm_eps", "hidden_size", "text_hidden_size", "num_attention_heads")
    },
}
# These select output formats, batch padding or token strings, or are not settings.
PROCESSOR_NO_EFFECT_KEYS = {
    *("feature_extractor_type", "return_attention_mask", "chunk_length", "n_samples"),
    *("nb_max_frames", "image_token", "audio_token", "image_bos_token", "audio_bos_token"),
    *("self", "kwargs", "tokenizer", "chat_template", "feature_extractor", "image_processor"),
}
FAMILIES = ["gpt-oss", "granite", "north", "inkling", "phi", "qwen3", "qwen3-moe", "qwen3-asr"]
INVALID_VALUE = "invalid value"


def is_key_read(hf_config, path):
    """Returns whether an invalid value at the key `path` changes moejax's config or is rejected."""
    edited = copy.deepcopy(hf_config)
    section = edited
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = INVALID_VALUE
    expected = parse_config(hf_config)
    try:
        return parse_config(edited) != expected
    except moejax.MoejaxError:
        return True


def iterate_key_paths(config, prefix=()):
    """Yields the paths of the fields and aliases with an effect, also those of sub-configs."""
    keys = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map)
    for key in keys - COMMON_NO_EFFECT_KEYS - NO_EFFECT_KEYS.get(type(config).__name__, set()):
        if key in config.sub_configs:
            yield from iterate_key_paths(getattr(config, key), (*prefix, key))
        else:
            yield (*prefix, key)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_config_field_is_read_or_has_no_effect(family):
    import transformers

    paths = set(
        iterate_key_paths(transformers.AutoConfig.from_pretrained(FAMILIES_DIRECTORY / family))
    )
    assert len(paths) > 10
    hf_config = read_family_config(family)
    # The outer config's values take precedence, in transformers too.
    paths -= {("text_config", key) for key in hf_config if family == "qwen3-asr"}
    assert sorted(path for path in paths if not is_key_read(hf_config, path)) == []


@pytest.mark.parametrize("family", ["gpt-oss", "granite", "north", "phi", "qwen3", "qwen3-moe"])
def test_every_optional_key_of_modeling_code_is_read(family):
    import transformers
    from transformers import masking_utils

    config = transformers.AutoConfig.from_pretrained(FAMILIES_DIRECTORY / family)
    modeling = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    source = inspect.getsource(modeling) + inspect.getsource(masking_utils)
    keys = set(re.findall(r'(?:get|has)attr\((?:self\.)?config, "(\w+)"', source))
    assert {"head_dim", "is_causal"} <= keys
    keys -= COMMON_NO_EFFECT_KEYS | NO_EFFECT_KEYS.get(type(config).__name__, set())
    assert sorted(key for key in keys if not is_key_read(read_family_config(family), [key])) == []


def test_every_rope_parameter_is_read_or_has_no_effect():
    from transformers.modeling_rope_utils import RopeParameters

    hf_config = read_family_config("qwen3") | {"rope_parameters": YARN}
    keys = RopeParameters.__annotations__
    unread_keys = [key for key in keys if not is_key_read(hf_config, ["rope_parameters", key])]
    assert unread_keys == ["mrope_section"]


@pytest.mark.parametrize("family", ["inkling", "qwen3-asr"])
def test_every_audio_processor_key_is_read_and_its_default_is_accepted(family):
    import transformers

    if family == "inkling":
        parameters = inspect.signature(transformers.InklingProcessor.__init__).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        defaults |= transformers.InklingFeatureExtractor().to_dict()
    else:
        defaults = transformers.Qwen3ASRFeatureExtractor().to_dict()
    defaults = {key: defaults[key] for key in defaults.keys() - PROCESSOR_NO_EFFECT_KEYS}
    hf_config = read_family_config(family)

    def parse_with_processor(processor):
        return parse_config(add_processor_keys(hf_config, lambda file_name: processor))

    assert len(defaults) > 5
    assert parse_with_processor(defaults) == parse_config(hf_config)
    for key in defaults:
        with pytest.raises(moejax.MoejaxError, match=key):
            parse_with_processor({key: INVALID_VALUE})


def assert_saved_logits_match(source, directory):
    """Saves `source` to `directory` and compares transformers' logits there with moejax's."""
    import torch
    import transformers

    model = moejax.load(source, mesh="data=1", dtype="float32")
    moejax.save(model, directory, format="safetensors")
    hf_config = json.loads((directory / "config.json").read_text())
    model_class = getattr(transformers, hf_config["architectures"][0])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference_model = model_class.from_pretrained(directory, dtype=torch.float32, **options)
    with torch.no_grad():
        logits = reference_model(torch.tensor([make_prompt()])).logits.numpy()
    np.testing.assert_allclose(model([make_prompt()]), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(("qwen3", ROPE_CASES[case][0]) for case in ("attn-factor", "linear", "per-layer-type")),
        ("qwen3", ROPE_CASES["default-top-level-theta"][0]),
        ("north", {"rope_scaling": YARN}),
        ("north", {"rope_scaling": YARN, "rope_parameters": None}),
        ("phi", {"rope_scaling": YARN}),
        ("qwen3-asr", {"rope_scaling": YARN}),
    ],
)
def test_transformers_applies_rope_keys_of_saved_config(tmp_path, copy_checkpoint, family, changes):
    source = copy_checkpoint(family)
    edit_json(source / "config.json", lambda config: config.update(changes))
    assert_saved_logits_match(source, tmp_path / "saved")


@pytest.mark.parametrize("case", ["attention-factor", "null-truncate"])
def test_transformers_applies_rope_keys_of_converted_gguf(tmp_path, case):
    source = write_qwen3_gguf(
        FAMILIES_DIRECTORY / "qwen3", tmp_path / "m.gguf", dict(GGUF_ROPE_CASES)[case]
    )
    assert_saved_logits_match(source, tmp_path / "saved")
