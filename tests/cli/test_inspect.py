"""`moejax inspect`: the memory estimate, the tensor table, and comparing checkpoints."""

import itertools
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import moejax
from moejax.cli.main import main
from tests.support.cases import TINY_DIRECTORY
from tests.support.generation import get_kv_cache_pool
from tests.support.helpers import ROOT, edit_safetensors

GPT_OSS_20B = ROOT / "checkpoints/gpt-oss-20b"


@pytest.fixture
def get_footprint(run_cli):
    return lambda source, options: run_cli("inspect", source, "--json", *options.split())[
        "footprint"
    ]


def count_first_device_bytes(tree):
    return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:these experts were not expanded")
@pytest.mark.parametrize(
    ("mesh", "quantize"),
    [("data=1", None), ("expert=4,tensor=4", None), ("data=2,expert=2", "mxfp4")],
)
def test_footprint_matches_allocated_bytes(get_footprint, mesh, quantize):
    options = f"--mesh {mesh} --batch-size 3 --context 1500 --device-memory 2GB"
    if quantize:
        options += f" --quantize {quantize}"
    footprint = get_footprint(TINY_DIRECTORY / "hf", options)
    model = moejax.load(TINY_DIRECTORY / "hf", mesh=mesh, quantize=quantize)
    engine = moejax.Engine(model, batch_size=3, chunk_size=2048)  # an accelerator's chunks
    next(engine.stream([[1], [2], [3]], max_tokens=1499))
    assert footprint["bytes"]["weights"] == count_first_device_bytes(model)
    assert sum(footprint["weights"].values()) == count_first_device_bytes(model)
    assert footprint["bytes"]["cache"] == count_first_device_bytes(get_kv_cache_pool(engine).arrays)


def test_footprint_reads_no_weights(get_footprint, checkpoint_directory):
    expected = get_footprint(checkpoint_directory, "--devices 2 --device-memory 2GB")
    shutil.rmtree(checkpoint_directory / "model")
    assert get_footprint(checkpoint_directory, "--devices 2 --device-memory 2GB") == expected


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ("--devices 1 --device-memory 32GB", False),
        ("--devices 1 --device-memory 32GB --quantize mxfp4 --context 131072", True),
        ("--devices 4 --device-memory 16GB --quantize mxfp4 --context 131072 --batch-size 8", True),
    ],
)
def test_quantized_20b_fits_one_32_gb_or_four_16_gb_devices(get_footprint, options, fits):
    assert get_footprint(GPT_OSS_20B, options)["fits"] is fits


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--device-memory 16GB", "--device-memory 32GB --quantize mxfp4 --batch-size 256"]
)
def test_every_suggested_option_fits(get_footprint, options):
    suggestions = get_footprint(GPT_OSS_20B, f"--mesh data=1 {options}")["would_fit"]
    assert len(suggestions) >= 2
    for suggestion in suggestions:
        # A suggestion replaces an earlier value, since the parser rejects a repeated option.
        words = f"--mesh data=1 {options} {suggestion}".split()
        values = dict(itertools.batched(words, 2, strict=True))
        merged_options = " ".join(f"{option} {value}" for option, value in values.items())
        assert get_footprint(GPT_OSS_20B, merged_options)["fits"]


def test_text_report_states_whether_model_fits(run_cli):
    command = ["inspect", ROOT / "checkpoints/gpt-oss-120b", "--quantize", "mxfp4"]
    assert "It fits in 80.00 GB" in run_cli(*command, "--devices", 1, "--device-memory", "80GB")
    assert "give --device-memory" in run_cli(*command, "--devices", 64)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--mesh expert=3", "invalid mesh"),
        ("--mesh expert=2 --devices 4", "the mesh has 2 devices"),
        ("--context 200000", "exceeds the model's context length of 131072"),
    ],
)
def test_inspect_rejects_invalid_options(capsys, options, expected_message):
    assert main(["inspect", str(GPT_OSS_20B), *options.split()]) == 1
    assert expected_message in capsys.readouterr().err


def test_tensor_table_groups_layers(run_cli):
    stdout = run_cli("inspect", GPT_OSS_20B, "--devices", 1)
    rows = [" ".join(line.split()) for line in stdout.splitlines()]
    assert "model/model/layers/{0-23}/self_attn/sinks BF16 [64] 24 1,536 3.07 kB" in rows
    assert "total 459 20,914,757,184 41.83 GB" in rows


def test_against_lists_differences(make_checkpoint, run_cli):
    def list_differences(source, other, *options):
        report = run_cli("inspect", source, "--against", other, "--json", *options)
        return {key: differences for key, differences in report.items() if differences}

    def change_values(tensors):
        tensors["lm_head.weight"][3, :2] = [np.nan, 1]
        tensors["model.norm.weight"][:5] *= 2

    def change_name_and_shape(tensors):
        tensors["new"] = tensors.pop("lm_head.weight")
        tensors["model.norm.weight"] = np.ones(3, "f4")

    assert not list_differences(
        TINY_DIRECTORY / "hf", TINY_DIRECTORY / "tensorstore-newest", "--values"
    )
    source = make_checkpoint("square")
    other = make_checkpoint("square")
    edit_safetensors(other, change_values)
    assert not list_differences(source, other)
    max_norm_weight = float(load_file(source / "model.safetensors")["model.norm.weight"][:5].max())
    assert list_differences(source, other, "--values")["values"] == {
        "lm_head/kernel": {"count": 2, "largest": None},
        "model/norm/kernel": {"count": 5, "largest": max_norm_weight},
    }

    edit_safetensors(other, change_name_and_shape)
    assert list_differences(source, other) == {
        "only_in_source": ["lm_head.weight"],
        "only_in_other": ["new"],
        "shapes": {"model.norm.weight": [[64], [3]]},
        "dtypes": {"model.norm.weight": ["BF16", "F32"]},
    }
    assert "3 tensors differ" in run_cli("inspect", source, "--against", other)
