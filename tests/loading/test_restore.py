"""Restores checkpoints of any chunking onto any mesh, with bounded reads and memory."""

import collections
import itertools
import json
import pickle
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
from safetensors.numpy import load_file, save_file

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.checkpoint.tensor import LazyTensor
from moejax.loading import restore, shards
from moejax.quant.quantize import quantize_weights
from moejax.quant.scheme import MXFP4
from moejax.tools.random_checkpoint import write_random_checkpoint
from moejax.utils.math import ceil_div
from moejax.utils.memory import count_bytes
from tests.support.cases import TINY_DIRECTORY
from tests.support.helpers import (
    ROOT,
    assert_trees_equal,
    edit_safetensors,
    get_float32_weights,
    list_meshes,
    run_python,
)

EXPERTS_PATH = "model/layers/0/mlp/experts"


def open_zarr(directory, path, metadata=None, **options):
    kvstore = {"driver": "file", "path": str(directory / path)}
    spec = {"driver": "zarr", "kvstore": kvstore, "metadata": metadata or {}}
    return ts.open(spec, **options).result()


def read_stored_arrays(directory):
    entries = json.loads((directory / "tensorstore_index.json").read_text())["prefixes"]["model"]
    return {entry["path"]: open_zarr(directory, entry["path"]).read().result() for entry in entries}


def read_expected_weights(directory):
    """Reads a tensorstore checkpoint without moejax, as float32 arrays by parameter path."""
    arrays = read_stored_arrays(directory)
    return {path.removeprefix("model/"): array.astype("f4") for path, array in arrays.items()}


def rechunk_checkpoint(directory, chunk_shape):
    for path, array in read_stored_arrays(directory).items():
        metadata = {"chunks": chunk_shape[-array.ndim :], "order": "F" if array.ndim > 1 else "C"}
        options = {"create": True, "delete_existing": True, "shape": array.shape}
        open_zarr(directory, path, metadata, dtype=array.dtype, **options)[...] = array


@pytest.fixture
def random_checkpoint(tmp_path):
    """Its experts are dequantized from MXFP4, in three blocks that no mesh divides evenly."""
    write_random_checkpoint(tmp_path, moejax.GptOssConfig.tiny(intermediate_size=96))
    return tmp_path


@pytest.mark.parametrize("name", ["tensorstore", "tensorstore-newest", "hf"])
def test_load_restores_onto_any_mesh(name):
    expected = read_expected_weights(TINY_DIRECTORY / "tensorstore")
    for mesh in ("data=1", "data=2,expert=2,tensor=2", "expert=8,tensor=2", "tensor=8"):
        model = moejax.load(TINY_DIRECTORY / name, mesh=mesh)
        assert_trees_equal(get_float32_weights(model), expected)


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
@pytest.mark.parametrize("chunk_shape", [(3, 24, 50), (8, 1000, 1000)], ids=["ragged", "single"])
def test_load_reads_each_chunk_once(random_checkpoint, monkeypatch, chunk_shape, quantize):
    expected = read_expected_weights(random_checkpoint)
    rechunk_checkpoint(random_checkpoint, list(chunk_shape))
    read_counts = collections.Counter()
    fill_buffer = LazyTensor.fill_buffer

    def read_and_count_chunks(tensor, index, output):
        chunk_ranges = [
            range(axis_slice.start // size, ceil_div(axis_slice.stop, size))
            for axis_slice, size in zip(index, chunk_shape[-len(index) :], strict=True)
        ]
        read_counts.update((tensor.name, *chunk) for chunk in itertools.product(*chunk_ranges))
        fill_buffer(tensor, index, output)

    monkeypatch.setattr(LazyTensor, "fill_buffer", read_and_count_chunks)
    monkeypatch.setattr(shards, "_SLAB_BYTES", 4096)
    model = moejax.load(random_checkpoint, mesh="data=2,expert=4,tensor=2", quantize=quantize)
    assert_trees_equal(get_float32_weights(model), expected)
    assert set(read_counts.values()) == {1}

    max((random_checkpoint / "model/lm_head/kernel").glob("[0-9]*")).unlink()
    with pytest.raises(moejax.MoejaxError, match="a chunk of model/lm_head/kernel is missing"):
        moejax.load(random_checkpoint, quantize=quantize)


def test_load_splits_interleaved_gate_and_up_projections():
    stored = load_file(TINY_DIRECTORY / "hf/model.safetensors")
    weights = get_float32_weights(moejax.load(TINY_DIRECTORY / "hf"))
    for projection, offset in (("gate", 0), ("up", 1)):
        for param_name, suffix in (("kernel", ""), ("bias", "_bias")):
            fused = stored[f"model.layers.0.mlp.experts.gate_up_proj{suffix}"].astype("f4")
            actual = weights[f"{EXPERTS_PATH}/{projection}_proj/{param_name}"]
            assert_trees_equal(actual, fused[..., offset::2])


def test_load_keeps_stored_mxfp4_on_every_mesh(make_checkpoint, transformers_golden):
    directory = make_checkpoint("mxfp4")
    name = "model.layers.0.mlp.experts.down_proj"

    def insert_every_byte(tensors):
        tensors[f"{name}_blocks"][:1, :8, :2] = np.arange(256).reshape(1, 8, 2, 16)
        tensors[f"{name}_scales"][:1, :8, :2] = np.arange(119, 135).reshape(1, 8, 2)

    edit_safetensors(directory, insert_every_byte)
    model = moejax.load(directory, mesh="data=1")
    assert model.model.layers[0].mlp.experts.down_proj.kernel.get_value().codes.dtype == np.uint32
    expected = get_float32_weights(model)
    inserted_values = expected[f"{EXPERTS_PATH}/down_proj/kernel"][:1, :64, :8]
    assert_trees_equal(inserted_values, transformers_golden["every_mxfp4_byte"])
    for mesh in list_meshes(8):
        assert_trees_equal(get_float32_weights(moejax.load(directory, mesh=mesh)), expected)


def test_load_requantizes_dequantized_mxfp4_exactly(random_checkpoint, recwarn):
    model = moejax.load(random_checkpoint, mesh="tensor=4", quantize="mxfp4")
    assert model.packing_error == 0
    assert not recwarn
    assert_trees_equal(get_float32_weights(model), read_expected_weights(random_checkpoint))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_mxfp4_requantization_is_exact_for_any_block_maximum(dtype):
    generator = np.random.default_rng(0)
    codes = generator.integers(generator.integers(1, 9, (2, 3, 1, 700)), size=(2, 3, 32, 700))
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes] * generator.choice([-1, 1], codes.shape)
    values = (values * 2.0 ** generator.integers(-100, 100, (2, 3, 1, 700))).reshape(2, 96, 700)
    quantized, (squared_error, _) = quantize_weights(values.astype(dtype), MXFP4)
    assert squared_error == 0
    assert_trees_equal(np.asarray(quantized.dequantize()), values.astype("f4"))


def test_load_rounds_to_float4_and_reports_the_error():
    unquantized = get_float32_weights(moejax.load(TINY_DIRECTORY / "hf", mesh="data=1"))
    with pytest.warns(UserWarning, match="relative error 0.117") as caught_warnings:
        model = moejax.load(TINY_DIRECTORY / "hf", mesh="tensor=2", quantize="mxfp4")
    assert caught_warnings.pop(UserWarning).filename == __file__
    quantized = get_float32_weights(model)
    paths = [path for path in unquantized if "experts" in path and path.endswith("kernel")]
    squared_error = sum(((quantized[path] - unquantized[path]) ** 2).sum() for path in paths)
    squared_norm = sum((unquantized[path] ** 2).sum() for path in paths)
    assert model.packing_error == pytest.approx(np.sqrt(squared_error / squared_norm), rel=1e-4)

    block = unquantized[paths[0]][:, :32]
    scale = 2 ** (np.floor(np.log2(np.abs(block).max(axis=1, keepdims=True))) - 2)
    expected = np.clip(block / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f4") * scale
    assert_trees_equal(quantized[paths[0]][:, :32], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_load_rounds_weights_only_if_dtype_is_set(make_checkpoint, dtype):
    def perturb_and_cast_weights(tensors):
        for name, array in tensors.items():
            tensors[name] = (array.astype("f4") * 1.001).astype(dtype)

    directory = make_checkpoint("square")
    edit_safetensors(directory, perturb_and_cast_weights)
    stored = load_file(directory / "model.safetensors")["lm_head.weight"].T
    model = moejax.load(directory, mesh="data=1")
    assert model.context.dtype == np.float32
    assert_trees_equal(get_float32_weights(model)["lm_head/kernel"], stored.astype("f4"))
    rounded = moejax.load(directory, mesh="data=1", dtype="bfloat16").lm_head.kernel[...]
    assert_trees_equal(np.asarray(rounded), stored.astype(ml_dtypes.bfloat16))


def test_load_reads_sharded_safetensors_through_symlinks(tmp_path):
    tensors = load_file(TINY_DIRECTORY / "hf/model.safetensors")
    weight_map = {}
    for shard_index in range(3):
        shard = dict(list(tensors.items())[shard_index::3])
        file_name = f"model-{shard_index}.safetensors"
        save_file(shard, tmp_path / f"blob{shard_index}")
        (tmp_path / file_name).symlink_to(tmp_path / f"blob{shard_index}")
        weight_map |= dict.fromkeys(shard, file_name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = (TINY_DIRECTORY / "hf/config.json").read_text()
    (tmp_path / "config.json").write_text(config, encoding="utf-8-sig", newline="\r\n")
    expected = read_expected_weights(TINY_DIRECTORY / "tensorstore")
    assert_trees_equal(get_float32_weights(moejax.load(tmp_path)), expected)


def test_checkpoint_lists_tensors_without_reading_arrays():
    tensors = CheckpointReader(ROOT / "checkpoints/gpt-oss-20b").tensors  # it has only the index
    assert len(tensors) == 459
    assert tensors["model/lm_head/kernel"].shape == (2880, 201088)


def test_load_never_unpickles(checkpoint_directory, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    (checkpoint_directory / "model_structure.json").write_text("never opened")
    assert moejax.load(checkpoint_directory).config.vocab_size == 512


def test_progress_bar_counts_every_stored_byte(monkeypatch, capsys):
    monkeypatch.setitem(restore.PROGRESS_STYLE, "delay", 0)
    moejax.load(TINY_DIRECTORY / "tensorstore")
    captured = capsys.readouterr()
    assert "restoring: 100%" in captured.err
    assert "902k/902k" in captured.err
    assert not captured.out


def test_load_retains_no_buffers_except_weights():
    tracemalloc.start()
    model = moejax.load(TINY_DIRECTORY / "hf", mesh="tensor=2")
    array_filter = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    allocations = tracemalloc.take_snapshot().filter_traces([array_filter]).traces
    tracemalloc.stop()
    allocated_bytes = sum(allocation.size for allocation in allocations)
    assert allocated_bytes == pytest.approx(count_bytes(model), rel=0.02)


PEAK_MEMORY_SCRIPT = r"""
import re, sys, moejax
from moejax.loading import restore
from moejax.utils.memory import count_bytes

def read_status_bytes(key):
    return 1024 * int(re.search(key + r":\s*(\d+)", open("/proc/self/status").read())[1])

source, warmup_source, mesh = sys.argv[1:]
moejax.load(warmup_source, mesh=mesh)
restore.STAGING_BYTES = 64 << 20
initial_bytes = read_status_bytes("VmRSS")
model = moejax.load(source, mesh=mesh)
print(read_status_bytes("VmHWM") - initial_bytes - count_bytes(model))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_load_peak_memory_is_bounded_for_any_device_count(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 32}
    write_random_checkpoint(tmp_path, moejax.GptOssConfig.tiny(num_hidden_layers=4, **sizes))
    for mesh in ("data=1", "data=4,expert=2,tensor=2"):
        arguments = (tmp_path, TINY_DIRECTORY / "tensorstore", mesh)
        process = run_python("-c", PEAK_MEMORY_SCRIPT, *arguments, JAX_NUM_CPU_DEVICES=16)
        assert int(process.stdout) < 2 * (64 << 20)  # in addition to 400 MB of weights
