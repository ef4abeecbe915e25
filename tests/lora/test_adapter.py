"""Saves, loads and merges adapters, and rejects invalid ones."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import moejax
from moejax.cli.main import main
from moejax.loading.abstract import get_quantized_weights
from moejax.models.base import LanguageModel
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY, make_prompts
from tests.support.helpers import (
    add_random_lora,
    assert_trees_equal,
    edit_json,
    get_float32_weights,
)

LOAD_OPTIONS = {"mesh": "data=1", "dtype": "float32"}
TOKENS = make_prompts("square")


class SavedAdapter(NamedTuple):
    base_directory: Path
    adapter_directory: Path
    model: LanguageModel


def assert_weights_equal(actual_model, expected_model):
    assert_trees_equal(get_float32_weights(actual_model), get_float32_weights(expected_model))


@pytest.fixture
def saved_adapter(make_checkpoint, tmp_path):
    """An MXFP4 model with a random adapter, and the directories of both."""
    base_directory = make_checkpoint("mxfp4")
    model = add_random_lora(moejax.load(base_directory, **LOAD_OPTIONS))
    moejax.save_adapter(model, tmp_path / "adapter é")
    return SavedAdapter(base_directory, tmp_path / "adapter é", model)


def test_adapter_loads_on_another_mesh_and_converted_base(saved_adapter, tmp_path):
    base_directory, adapter_directory, model = saved_adapter
    adapter_config = json.loads((adapter_directory / "adapter_config.json").read_text())
    assert adapter_config["base_model_name_or_path"] == str(base_directory)
    converted = tmp_path / "dequantized"
    main(["convert", str(base_directory), str(converted), "--expand", "--dtype", "float32"])
    reloaded = moejax.load(converted, adapter=adapter_directory, mesh="expert=4,tensor=2")
    assert_weights_equal(reloaded, model)

    truncated = moejax.load(base_directory, adapter=adapter_directory, layers=1)
    weights = get_float32_weights(model)
    expected = {path: array for path, array in weights.items() if "layers/1" not in path}
    assert_trees_equal(get_float32_weights(truncated), expected)


@pytest.mark.parametrize("targets", ["gate_up_proj", "down_proj", "router,k_proj"])
def test_adapter_round_trips_with_any_targets(tiny_model, tmp_path, targets):
    moejax.save_adapter(add_random_lora(tiny_model, targets), tmp_path)
    assert_weights_equal(moejax.load(TINY_DIRECTORY / "hf", adapter=tmp_path), tiny_model)


def test_version_1_adapter_loads():
    model = moejax.load(TINY_DIRECTORY / "hf", adapter=DATA_DIRECTORY / "version-1/adapter")
    assert_weights_equal(model, add_random_lora(moejax.load(TINY_DIRECTORY / "hf")))


def test_version_1_adapter_rejects_another_base(make_checkpoint):
    with pytest.raises(moejax.MoejaxError, match="has other weights: its fingerprint differs"):
        moejax.load(make_checkpoint("square"), adapter=DATA_DIRECTORY / "version-1/adapter")


@pytest.mark.parametrize("base_name", ["version-1/safetensors", "version-2/dequantized"])
def test_version_2_adapter_loads(base_name):
    source = DATA_DIRECTORY / base_name
    model = moejax.load(source, adapter=DATA_DIRECTORY / "version-2/adapter", **LOAD_OPTIONS)
    assert_weights_equal(model, add_random_lora(moejax.load(source, **LOAD_OPTIONS), "k_proj"))


@pytest.mark.slow
def test_generation_with_adapter_matches_merged_model(saved_adapter):
    model = saved_adapter.model
    expected_logits = np.asarray(model(TOKENS))
    [completion] = moejax.Engine(model).generate(TOKENS[0, :30], max_tokens=6, ignore_eos=True)
    moejax.merge_lora(model)
    assert not get_quantized_weights(model)
    assert not any("lora" in path for path in get_float32_weights(model))
    np.testing.assert_allclose(model(TOKENS), expected_logits, atol=1e-4)
    sequence = np.r_[TOKENS[0, :30], completion.tokens, 0]
    assert model([sequence, sequence])[0, 29:35].argmax(-1).tolist() == completion.tokens


def test_convert_merges_and_reports_quantization_error(saved_adapter, run_cli, tmp_path):
    base_directory, adapter_directory, model = saved_adapter
    moejax.merge_lora(model)
    expected = get_float32_weights(model)

    def convert_and_load_checkpoint(name, *options):
        arguments = (base_directory, tmp_path / name, "--adapter", adapter_directory, *options)
        report = run_cli("convert", *arguments, "--json")
        return report["packing_error"], moejax.load(tmp_path / name)

    error, unquantized_model = convert_and_load_checkpoint("unquantized", "--format", "safetensors")
    assert error is None
    assert not get_quantized_weights(unquantized_model)
    assert unquantized_model.context.dtype == "bfloat16"
    for path, array in get_float32_weights(unquantized_model).items():
        np.testing.assert_allclose(array, expected[path], rtol=2**-8, atol=1e-7, err_msg=path)

    moejax.save(model, tmp_path / "from memory")
    for name in ("unquantized", "from memory"):  # the adapter would be applied twice
        with pytest.raises(moejax.MoejaxError, match="has other weights"):
            moejax.load(tmp_path / name, adapter=adapter_directory)

    error, quantized_model = convert_and_load_checkpoint(
        "quantized", "--quantize", "experts=W7/g32"
    )
    actual = get_float32_weights(quantized_model)
    paths = list(get_quantized_weights(quantized_model))
    squared_error = sum(((actual[path] - expected[path]) ** 2).sum() for path in paths)
    squared_norm = sum((expected[path] ** 2).sum() for path in paths)
    assert len(paths) == 6
    assert error == pytest.approx(np.sqrt(squared_error / squared_norm), rel=1e-3)


def test_adapter_rejects_another_base_unless_record_is_deleted(saved_adapter, make_checkpoint):
    base_directory, adapter_directory, _ = saved_adapter
    other_directory = make_checkpoint("mxfp4", seed=1)
    expected_message = f"was trained on {base_directory}, and {other_directory} has other"
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.load(other_directory, adapter=adapter_directory)
    (adapter_directory / "moejax_adapter.json").unlink()
    model = moejax.load(other_directory, adapter=adapter_directory)
    assert model.model.layers[1].mlp.router.lora.scale == 5 / 3
    with pytest.raises(moejax.MoejaxError, match="the adapter does not fit: .*lora_"):
        moejax.load(make_checkpoint("odd"), adapter=adapter_directory)


def test_load_names_factor_with_flipped_bit(saved_adapter):
    weights_file = saved_adapter.adapter_directory / "adapter_model.safetensors"
    content = bytearray(weights_file.read_bytes())
    content[-9] ^= 1
    weights_file.write_bytes(content)
    with pytest.raises(moejax.MoejaxError, match=r"lora_.\.weight of .* is corrupt"):
        moejax.load(saved_adapter.base_directory, adapter=saved_adapter.adapter_directory)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"rank_pattern": {"q_proj": 4}}, "not plain LoRA: its rank_pattern"),
        ({"init_lora_weights": "pissa"}, "not plain LoRA: its init_lora_weights"),
        ({"peft_type": "IA3"}, "not plain LoRA: its peft_type"),
        ({"use_dora": True}, "not plain LoRA: its use_dora is True, expected null or false"),
        ({"lora_bias": True}, "not plain LoRA: its lora_bias"),
        ({"arrow_config": {}}, "not plain LoRA: its arrow_config"),
        ({"kasa_config": {"beta": 0.1}}, "not plain LoRA: its kasa_config"),
        ({"use_future_variant": True}, "not plain LoRA: its use_future_variant"),
        ({"lora_alpha": None}, "lora_alpha must be a number > 0"),
        ({"target_modules": "(q_proj"}, "invalid regular expression"),
        ({"target_modules": [3]}, "its target_modules is .3., expected a list of names"),
        ({"target_parameters": None}, "unknown tensors"),
        ({"r": 4}, "does not fit"),
        ({"peft_version": "0.18.1"}, "before PEFT 0.19.1"),
    ],
)
def test_load_rejects_unsupported_peft_config(
    make_checkpoint, tmp_path, overrides, expected_message
):
    directory = shutil.copytree(DATA_DIRECTORY / "peft/granite", tmp_path / "adapter")
    edit_json(directory / "adapter_config.json", lambda config: config.update(overrides))
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.load(make_checkpoint("granite"), adapter=directory)


def test_save_never_drops_adapter_or_overwrites_other_files(saved_adapter, tmp_path):
    base_directory, adapter_directory, model = saved_adapter
    with pytest.raises(moejax.MoejaxError, match="use save_adapter, or merge_lora"):
        moejax.save(model, tmp_path / "model")
    with pytest.raises(moejax.MoejaxError, match="not an empty directory"):
        moejax.save_adapter(model, adapter_directory)
    with pytest.raises(moejax.MoejaxError, match="would delete"):
        moejax.save_adapter(model, base_directory, overwrite=True)
    with pytest.raises(moejax.MoejaxError, match="has an adapter already"):
        moejax.add_lora(model)
