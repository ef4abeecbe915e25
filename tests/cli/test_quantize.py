"""`moejax quantize`: plans, recipes, calibration and the quality report."""

import json
import pydoc_data.topics

import numpy as np
import pytest
from safetensors.numpy import save_file

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.cli.main import main
from moejax.loading.abstract import get_quantized_weights
from moejax.tools.convert import dequantize_weight
from moejax.tools.quality import ReferenceLogits
from tests.support.cases import CASES, TINY_DIRECTORY
from tests.support.helpers import (
    assert_trees_equal,
    edit_safetensors,
    get_float32_weights,
    write_byte_tokenizer,
)

HF_DIRECTORY = TINY_DIRECTORY / "hf"
PLAN = "decoder=W3/g32/asym lm_head=W8/g32/sym"
RULE = {"pattern": "o_proj", "bits": 4, "group_size": 32}


@pytest.fixture
def run_quantize(run_cli):
    return lambda *arguments: run_cli("quantize", *arguments, "--json")


@pytest.mark.parametrize("name", ["hf", "tensorstore"])
def test_output_matches_dry_run_and_quantization_at_load(run_quantize, tmp_path, name):
    source = TINY_DIRECTORY / name
    plan_report = run_quantize(source, "--plan", PLAN, "--dry-run")
    report = run_quantize(source, tmp_path / "out", "--plan", PLAN, "--tokens", 0)
    assert report["bytes"] == plan_report["summary"]["output_bytes"]
    assert report["quality"] is None
    assert report["format"] == CheckpointReader(source).format
    expected = get_float32_weights(moejax.load(tmp_path / "out"))
    for recipe in (PLAN, plan_report["recipe"], tmp_path / "out/quantization_recipe.json"):
        assert_trees_equal(get_float32_weights(moejax.load(source, quantize=recipe)), expected)


def test_plan_selects_same_modules_in_every_weight_map(make_checkpoint):
    def list_quantized_modules(source, plan):
        weights = get_quantized_weights(moejax.load(source, quantize=plan))
        return {path.split("/")[-2] for path in weights}

    expert_modules = {"gate_proj", "up_proj", "down_proj"}
    attention_modules = {"q_proj", "k_proj", "v_proj", "o_proj"}
    granite = make_checkpoint("granite")
    for source in (HF_DIRECTORY, TINY_DIRECTORY / "tensorstore", granite):
        assert list_quantized_modules(source, "experts=W4") == expert_modules
        assert list_quantized_modules(source, "decoder=W4") == expert_modules | attention_modules
        assert list_quantized_modules(source, "router=W8 embed=W8") == {"router", "embed_tokens"}
    assert list_quantized_modules(granite, "lm_head=W8") == {"embed_tokens"}  # its head is tied


def test_quantize_accepts_unsupported_family(run_quantize, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {
        "conv.weight": (40, 1, 3, 3),
        "stack.w": (3, 8, 48),
        "a.weight": (5, 256),
        "mtp.x": (4, 32),
    }
    tensors = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors | {"a.bias": np.ones(5, "f4")}, tmp_path / "model.safetensors")
    recipe = {"rules": [{"pattern": "", "bits": 6, "group_size": 128}], "drop_prefixes": ["mtp."]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe), encoding="utf-8-sig")
    report = run_quantize(tmp_path, tmp_path / "out", "--recipe", tmp_path / "recipe.json")
    assert "cannot run" in report["unmeasured"]
    assert report["bytes"] == report["summary"]["output_bytes"]
    weights = CheckpointReader(tmp_path / "out").weights
    assert dequantize_weight(weights.pop("a.bias")).dtype == np.float32
    group_sizes = {name: weight.scheme.group for name, weight in weights.items()}
    assert group_sizes == {"conv.weight": 9, "stack.w": 16, "a.weight": 128}
    for name, weight in weights.items():
        np.testing.assert_allclose(dequantize_weight(weight).read(), tensors[name], atol=0.08)


@pytest.mark.slow
def test_kl_divergence_and_perplexity_match_their_definitions(tiny_model):
    windows = np.random.default_rng(0).integers(512, size=(2, 20))

    def compute_probabilities(model):
        exp_logits = np.exp(np.asarray(model(windows), "f8"))
        return exp_logits / exp_logits.sum(-1, keepdims=True)

    quantized_model = moejax.load(HF_DIRECTORY, mesh="data=1", dtype="float32", quantize=PLAN)
    p = compute_probabilities(tiny_model)
    q = compute_probabilities(quantized_model)
    report = ReferenceLogits.from_model(tiny_model, windows).compare_model(quantized_model)
    assert report["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    target_probabilities = np.take_along_axis(q[:, :-1], windows[:, 1:, None], -1)
    expected_perplexity = np.prod(target_probabilities ** (-1 / target_probabilities.size))
    assert report["perplexity_after"] == pytest.approx(expected_perplexity, rel=1e-3)


@pytest.mark.slow
def test_calibration_allocates_bits_to_sensitive_weights(
    run_quantize, make_checkpoint, tmp_path, monkeypatch
):
    """The second layer's attention has no effect on the output, so it must gain no bits."""
    inactive_module = "model.layers.1.self_attn"
    monkeypatch.setitem(CASES["square"], "vocab_size", 262)
    source = write_byte_tokenizer(make_checkpoint("square"))
    edit_safetensors(source, lambda tensors: tensors[f"{inactive_module}.o_proj.weight"].fill(0))
    (tmp_path / "text").write_text(pydoc_data.topics.topics["assignment"], encoding="utf-8")
    options = ["--calibration", tmp_path / "text", "--tokens", 512]
    uniform = run_quantize(source, tmp_path / "uniform", "--plan", "attention=W4", *options)
    options += ["--budget", f"{uniform['bytes']}B"]
    calibrated = run_quantize(source, tmp_path / "calibrated", "--plan", "attention=W2", *options)
    assert calibrated["bytes"] <= uniform["bytes"]
    inactive_bits = {
        entry["bits"]
        for name, entry in calibrated["manifest"].items()
        if inactive_module in name and "bits" in entry
    }
    assert inactive_bits == {2}
    assert calibrated["quality"]["kl_divergence"] < uniform["quality"]["kl_divergence"] / 2
    model = moejax.load(source, quantize=tmp_path / "calibrated/quantization_recipe.json")
    expected = get_float32_weights(moejax.load(tmp_path / "calibrated"))
    assert_trees_equal(get_float32_weights(model), expected)


@pytest.mark.slow
def test_quality_without_calibration_uses_sampled_text(run_cli, tmp_path):
    stdout = run_cli("quantize", HF_DIRECTORY, tmp_path / "out", "--plan", PLAN, "--tokens", 16)
    assert "On 16 tokens sampled from the original, the KL divergence is" in stdout


@pytest.mark.parametrize(
    ("recipe", "expected_message"),
    [
        ({"rules": [RULE | {"bits": 9}]}, "2 to 8 bits"),
        ({"rules": [RULE | {"bits": "4"}]}, "bits in rule 1 of the recipe must be an integer"),
        ({"rules": [RULE | {"groupsize": 4}]}, "key 'groupsize'; did you mean 'group_size'?"),
        ({"rules": [{"pattern": "x"}]}, "is missing the required keys: bits, group_size"),
        ({"rules": [RULE | {"pattern": "("}]}, "not a valid regular expression"),
        ({"rules": [RULE | {"pattern": "o_prof", "name": "typo"}]}, "'typo' matches no weight"),
        ({"rules": [], "drop_prefixes": "mtp"}, "must be a list"),
        ({"rules": [], "drop_prefixes": ["lm_head"]}, "1 missing tensor"),
        ({"rules": [RULE], "memory_budget_bytes": 1e3}, "the budget minus its reserve is 1,000"),
        ({"plan": "decoder=4bit"}, "unknown quantize 'decoder=4bit'"),
    ],
)
def test_quantize_rejects_invalid_recipe(tmp_path, capsys, recipe, expected_message):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    arguments = [HF_DIRECTORY, tmp_path / "out", "--recipe", tmp_path / "recipe.json", "--json"]
    assert main(["quantize", *map(str, arguments)]) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
