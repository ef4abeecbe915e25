"""`save` writes the model that is in memory, or names the edit that it would lose."""

import dataclasses
import json

import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.layers.moe import sigmoid
from tests.support.cases import TINY_DIRECTORY

TOKENS = np.arange(32).reshape(2, 16)


def set_active_experts(model):
    model.model.layers[1].mlp.top_k = 1


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


def remove_layer(model):
    model.model.layers = nnx.List(list(model.model.layers)[:-1])


def replace_config(model):
    model.config = dataclasses.replace(model.config, swiglu_limit=3.0)


def replace_weighting(model):
    model.model.layers[0].mlp.weighting = sigmoid


def override_method(model):
    model.model.layers[0].mlp.route_tokens = print


def remove_sinks(model):
    model.model.layers[0].self_attn.sinks = None


def scale_logits(model):
    model.logit_scale = 0.5


def replace_norm(model):
    model.model.layers[0].input_layernorm = nnx.RMSNorm(model.config.hidden_size, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("edit_model", "expected_message"),
    [
        (set_active_experts, r"model.model.layers\[1\].mlp.top_k is 1, and the config gives \d"),
        (swap_layers, r"layers\[0\].self_attn.window is None, and the config gives \d"),
        (remove_layer, "model.model.layers has 3 modules, and the config gives 4"),
        (replace_config, r"activation is ClampedSwiglu\(limit=7.0.* gives .*\(limit=3.0"),
        (replace_weighting, r"layers\[0\].mlp.weighting is <function sigmoid"),
        (override_method, r"layers\[0\].mlp.route_tokens is <built-in function print"),
        (remove_sinks, "sinks is None, and the config gives a parameter of shape"),
        (scale_logits, "model.logit_scale is 0.5, and the config gives 1.0"),
        (replace_norm, "input_layernorm is a module of type RMSNorm"),
    ],
)
def test_save_rejects_edit_that_config_does_not_record(
    tiny_model, tmp_path, edit_model, expected_message
):
    edit_model(tiny_model)
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.save(tiny_model, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_save_rejects_edit_that_explicit_config_does_not_record(tiny_model, tmp_path):
    set_active_experts(tiny_model)
    with pytest.raises(moejax.MoejaxError, match="mlp.top_k is 1"):
        moejax.save(tiny_model, tmp_path / "saved", config=TINY_DIRECTORY / "hf")


@pytest.mark.parametrize("passes_config", [False, True])
def test_save_keeps_edits_that_config_records(tiny_model, tmp_path, passes_config):
    swap_layers(tiny_model)
    for layer in tiny_model.model.layers:
        layer.mlp.top_k = 1
    tiny_model.label = "an attribute that no code reads"
    first_type, second_type, *other_types = tiny_model.config.layer_types
    layer_types = (second_type, first_type, *other_types)
    config = dataclasses.replace(tiny_model.config, num_experts_per_tok=1, layer_types=layer_types)
    if not passes_config:
        tiny_model.config = config
    moejax.save(tiny_model, tmp_path / "saved", config=config if passes_config else None)
    loaded = moejax.load(tmp_path / "saved", mesh="data=1")
    np.testing.assert_array_equal(loaded(TOKENS), tiny_model(TOKENS))


def test_explicit_config_overrides_unedited_model(tiny_model, tmp_path):
    config = dataclasses.replace(tiny_model.config, swiglu_limit=3.0)
    moejax.save(tiny_model, tmp_path / "saved", config=config)
    assert moejax.load(tmp_path / "saved", mesh="data=1").config.swiglu_limit == 3.0


def test_removed_stop_token_stays_removed(checkpoint_directory, tmp_path):
    generation_config = {"eos_token_id": [7, 9], "temperature": 0.6}
    (checkpoint_directory / "generation_config.json").write_text(json.dumps(generation_config))
    model = moejax.load(checkpoint_directory, mesh="data=1")
    model.config = dataclasses.replace(model.config, eos_token_id=(9,))
    moejax.save(model, tmp_path / "saved")
    assert moejax.load(tmp_path / "saved", mesh="data=1").config.eos_token_id == (9,)
    saved_config = json.loads((tmp_path / "saved/generation_config.json").read_text())
    assert saved_config == generation_config | {"eos_token_id": [9]}


def test_save_adapter_rejects_scales_that_differ_by_module(tiny_model, tmp_path):
    moejax.add_lora(tiny_model, "attention", rank=2, alpha=4)
    tiny_model.model.layers[0].self_attn.q_proj.lora.scale = 3.0
    with pytest.raises(moejax.MoejaxError, match=r"\(rank, scale\) = \(2, 2.0\), \(2, 3.0\)"):
        moejax.save_adapter(tiny_model, tmp_path / "adapter")


def test_tool_use_template_survives_save_and_overwrite(tokenizer_checkpoint_directory, tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    (tokenizer_checkpoint_directory / name).parent.mkdir()
    (tokenizer_checkpoint_directory / name).write_text("{{ tools }}")
    model = moejax.load(tokenizer_checkpoint_directory, mesh="data=1")
    for _ in range(2):
        moejax.save(model, tmp_path / "saved", overwrite=True)
        assert (tmp_path / "saved" / name).read_text() == "{{ tools }}"
