"""A merge retains the adapter's update or is rejected, and writes names that transformers reads."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import moejax
from moejax.cli.main import main
from moejax.loading import restore
from moejax.lora import retention
from moejax.lora.inject import get_lora_params
from tests.support.helpers import assert_trees_equal, edit_json, get_float32_weights

LOAD_OPTIONS = {"mesh": "data=1"}


def add_update(model, targets, std):
    """Adds an adapter whose B factors have the standard deviation `std`."""
    moejax.add_lora(model, targets)
    generator = np.random.default_rng(0)
    for path, factor in get_lora_params(model).items():
        if path.endswith("lora/b"):
            values = generator.normal(0, std, factor.shape).astype(np.float32)
            factor.set_value(jax.device_put(values, factor[...].sharding))
    return model


def compute_updates(model):
    """Returns the base weights and `scale * A @ B`, each by the path of a kernel."""
    arrays = get_float32_weights(model)
    updates = {}
    for path in (path for path in arrays if path.endswith("lora/b")):
        a = arrays[path.replace("/up_proj/", "/gate_proj/").replace("lora/b", "lora/a")]
        updates[path.replace("lora/b", "kernel")] = 2 * a @ arrays[path]
    return arrays, updates


def compute_retained_fraction(merged, base, updates):
    projection = sum(np.vdot(merged[path] - base[path], updates[path]) for path in updates)
    return projection / sum(np.vdot(update, update) for update in updates.values())


def run_failing_command(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


@pytest.fixture
def make_adapter(make_checkpoint, tmp_path):
    """A function that returns the base and adapter directories, the weights and the updates."""

    def write_adapter(case, targets, std):
        base = make_checkpoint(case)
        model = add_update(moejax.load(base, **LOAD_OPTIONS), targets, std)
        moejax.save_adapter(model, tmp_path / "adapter")
        return base, tmp_path / "adapter", *compute_updates(model)

    return write_adapter


@pytest.mark.parametrize(
    ("case", "targets", "options", "storage_type"),
    [
        ("mxfp4", "attention,experts", ["--quantize", "mxfp4"], "mxfp4"),
        ("square", "attention", ["--dtype", "bfloat16"], "bfloat16"),
    ],
)
def test_convert_rejects_requested_type_that_erases_the_update(
    make_adapter, run_cli, capsys, tmp_path, case, targets, options, storage_type
):
    base, adapter, *_ = make_adapter(case, targets, 1e-4)
    output = tmp_path / "output"
    run_cli("convert", base, output, "--format", "safetensors")
    before = {file.name: file.read_bytes() for file in output.iterdir()}
    stderr = run_failing_command(
        capsys, "convert", base, output, "--adapter", adapter, "--overwrite", *options
    )
    assert re.search(rf"rounding to {storage_type} would retain \d+% of the adapter's", stderr)
    assert {file.name: file.read_bytes() for file in output.iterdir()} == before


def test_clipping_by_mxfp4_does_not_count_as_a_retained_update(
    make_checkpoint, run_cli, capsys, tmp_path
):
    """Gaussian weights have groups whose maximum is a power of two, which any decrease clips."""
    base = tmp_path / "base"
    run_cli(
        "convert", make_checkpoint("square"), base, "--quantize", "mxfp4", "--format", "safetensors"
    )
    model = add_update(moejax.load(base, **LOAD_OPTIONS), "experts", 1e-5)
    moejax.save_adapter(model, tmp_path / "adapter")
    options = "--adapter", tmp_path / "adapter", "--quantize", "mxfp4"
    stderr = run_failing_command(capsys, "convert", base, tmp_path / "output", *options)
    assert re.search(r"would retain \d% of", stderr)


def test_rejection_gives_the_retained_fraction(make_adapter, capsys, tmp_path):
    base, adapter, arrays, updates = make_adapter("square", "attention", 2e-4)
    rounded = {
        path: (arrays[path] + update).astype(ml_dtypes.bfloat16).astype(np.float32)
        for path, update in updates.items()
    }
    options = "--adapter", adapter, "--dtype", "bfloat16"
    stderr = run_failing_command(capsys, "convert", base, tmp_path / "output", *options)
    assert f"retain {compute_retained_fraction(rounded, arrays, updates):.0%} of" in stderr


@pytest.mark.parametrize(
    ("case", "std", "options", "expected_dtype"),
    [
        ("mxfp4", 1e-4, [], "float32"),
        ("square", 1e-4, [], "float32"),
        ("square", 2e-2, [], "bfloat16"),
        ("square", 2e-2, ["--dtype", "bfloat16"], "bfloat16"),
        ("square", 2e-2, ["--quantize", "experts=W4/g32"], "bfloat16"),
    ],
)
def test_convert_retains_the_update_and_reports_the_fraction(
    make_adapter, run_cli, tmp_path, case, std, options, expected_dtype
):
    base, adapter, arrays, updates = make_adapter(case, "attention,experts", std)
    output = tmp_path / "output"
    report = run_cli(
        "convert", base, output, "--adapter", adapter, "--format", "safetensors", "--json", *options
    )
    fraction = compute_retained_fraction(
        get_float32_weights(moejax.load(output, **LOAD_OPTIONS)), arrays, updates
    )
    assert fraction > 0.9
    assert report["retained_update_fraction"] == pytest.approx(fraction, abs=1e-3)
    assert json.loads((output / "config.json").read_text())["dtype"] == expected_dtype


def test_large_weights_are_measured_on_a_sample(make_adapter, run_cli, tmp_path, monkeypatch):
    base, adapter, arrays, updates = make_adapter("square", "gate_up_proj", 1e-2)
    monkeypatch.setattr(retention, "_MAX_MEASURED_VALUES", 2048)
    report = run_cli("convert", base, tmp_path / "output", "--adapter", adapter, "--json")
    merged = get_float32_weights(moejax.load(tmp_path / "output", **LOAD_OPTIONS))
    expected = compute_retained_fraction(merged, arrays, updates)
    assert report["retained_update_fraction"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("std", "expected_dtype"), [(1e-4, "float32"), (2e-2, "bfloat16")])
def test_merge_lora_retains_the_update(make_checkpoint, std, expected_dtype):
    model = moejax.load(make_checkpoint("mxfp4"), **LOAD_OPTIONS)
    arrays, updates = compute_updates(add_update(model, "q_proj,gate_up_proj", std))
    reported = moejax.merge_lora(model)
    fraction = compute_retained_fraction(get_float32_weights(model), arrays, updates)
    assert fraction > 0.9
    assert reported == pytest.approx(fraction, abs=1e-3)
    layer = model.model.layers[1]
    assert layer.self_attn.q_proj.kernel.dtype == expected_dtype
    assert layer.mlp.experts.up_proj.kernel.dtype == expected_dtype
    assert layer.self_attn.k_proj.kernel.dtype == "bfloat16"


def test_load_with_quantize_leaves_the_adapter_exact(make_adapter):
    base, adapter, _, expected = make_adapter("mxfp4", "attention,experts", 1e-4)
    model = moejax.load(base, adapter=adapter, quantize="decoder=W3", **LOAD_OPTIONS)
    assert_trees_equal(compute_updates(model)[1], expected)


def test_rounding_after_a_merge_is_rejected_if_it_erases_the_update(
    make_adapter, run_cli, capsys, tmp_path, monkeypatch
):
    base, adapter, arrays, updates = make_adapter("mxfp4", "experts", 1e-4)
    merged = tmp_path / "merged"
    run_cli("convert", base, merged, "--adapter", adapter, "--format", "safetensors")
    message = "has a merged adapter, and rounding .*experts.* would retain an estimated"
    for arguments in [
        ("quantize", merged, tmp_path / "output", "--plan", "mxfp4"),
        ("convert", merged, tmp_path / "output", "--quantize", "mxfp4"),
        ("convert", merged, tmp_path / "output", "--dtype", "bfloat16"),
    ]:
        assert re.search(message, run_failing_command(capsys, *arguments))
    assert not (tmp_path / "output").exists()
    with monkeypatch.context() as patch, pytest.raises(moejax.MoejaxError, match=message):
        patch.delattr(restore, "restore_params")
        moejax.load(merged, quantize="mxfp4", **LOAD_OPTIONS)

    moejax.load(
        merged, quantize="attention=W4/g32", **LOAD_OPTIONS
    )  # which the adapter did not change
    edit_json(merged / "config.json", lambda config: config.pop("merged_adapters"))
    rounded = get_float32_weights(moejax.load(merged, dtype="bfloat16", **LOAD_OPTIONS))
    assert compute_retained_fraction(rounded, arrays, updates) < 0.6


def test_quantizing_after_a_merge_into_unquantized_weights_is_accepted(
    make_adapter, run_cli, tmp_path
):
    base, adapter, arrays, updates = make_adapter("square", "attention,experts", 2e-2)
    run_cli("convert", base, tmp_path / "merged", "--adapter", adapter, "--format", "safetensors")
    model = moejax.load(tmp_path / "merged", quantize="decoder=W4/g16", **LOAD_OPTIONS)
    assert compute_retained_fraction(get_float32_weights(model), arrays, updates) > 0.9


def test_merge_into_some_layers_writes_transformers_names(make_checkpoint, run_cli, tmp_path):
    base = make_checkpoint("mxfp4")
    first_layer = add_update(moejax.load(base, layers=1, **LOAD_OPTIONS), "experts", 2e-2)
    moejax.save_adapter(first_layer, tmp_path / "adapter")
    output = tmp_path / "output"
    stdout = run_cli(
        "convert", base, output, "--adapter", tmp_path / "adapter", "--format", "safetensors"
    )
    assert "--expand" not in stdout
    with safe_open(output / "model.safetensors", "numpy") as file:
        names = set(file.keys())
    assert "model.layers.0.mlp.experts.gate_up_proj" in names
    assert "model.layers.1.mlp.experts.gate_up_proj_blocks" in names
    config = json.loads((output / "config.json").read_text())["quantization_config"]
    skipped_experts = [name for name in config["modules_to_not_convert"] if "experts" in name]
    assert skipped_experts == ["model.layers.0.mlp.experts"]
    path = "model/layers/1/mlp/experts/up_proj/kernel"
    assert_trees_equal(
        *(
            get_float32_weights(moejax.load(source, **LOAD_OPTIONS))[path]
            for source in (output, base)
        )
    )


def test_merge_into_one_projection_is_marked_as_unreadable_by_transformers(
    make_adapter, run_cli, tmp_path
):
    base, adapter, *_ = make_adapter("mxfp4", "down_proj", 2e-2)
    options = "--format", "safetensors"
    assert "--expand" in run_cli(
        "convert", base, tmp_path / "mixed", "--adapter", adapter, *options
    )
    config = json.loads((tmp_path / "mixed/config.json").read_text())
    assert "quant_method" not in config["quantization_config"]
    run_cli("convert", tmp_path / "mixed", tmp_path / "expanded", "--expand", *options)
    assert "quantization_config" not in json.loads((tmp_path / "expanded/config.json").read_text())
