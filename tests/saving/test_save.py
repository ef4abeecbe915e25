"""Saves are atomic, verified, and readable by other libraries."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from safetensors.numpy import load_file, save_file

import moejax
from moejax.checkpoint.formats import orbax, safetensors
from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.reader import CHECKPOINT_OWNERSHIP, CheckpointReader
from moejax.cli.main import main
from moejax.files import atomic, staging
from moejax.tools.convert import dequantize_weight
from moejax.tools.random_checkpoint import write_random_checkpoint
from tests.support.cases import DATA_DIRECTORY, FULL_QUANTIZATION_PLAN, TINY_DIRECTORY
from tests.support.helpers import (
    ROOT,
    assert_trees_equal,
    edit_json,
    get_float32_weights,
    run_python,
    write_byte_tokenizer,
)
from tests.support.writers import GGMLType, write_gguf

parametrize_formats = pytest.mark.parametrize("format", ["tensorstore", "orbax", "safetensors"])


def run_convert(*arguments):
    assert main(["convert", *map(str, arguments)]) == 0


def get_raw_bytes(tree):
    """Returns the dtype and the bytes of each array, without dequantizing."""
    return [(array.dtype, np.asarray(array).tobytes()) for array in jax.tree.leaves(tree)]


def load_raw_bytes(source):
    return get_raw_bytes(moejax.load(source, mesh="data=1"))


def make_small_model(seed=0):
    config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
    return moejax.random_model(config, seed=seed, mesh="data=1")


@parametrize_formats
@pytest.mark.parametrize(
    ("case", "quantize"),
    [
        ("square", None),
        ("mxfp4", None),
        ("odd", FULL_QUANTIZATION_PLAN),
        ("granite", FULL_QUANTIZATION_PLAN),
        ("granite", None),
    ],
)
def test_round_trip_is_bit_exact(make_checkpoint, tmp_path, monkeypatch, format, case, quantize):
    monkeypatch.setattr(safetensors, "MAX_SHARD_BYTES", 100_000)
    source = make_checkpoint(case)
    expected = moejax.load(source, mesh="data=1", quantize=quantize)
    sharded = moejax.load(source, mesh="data=2,expert=2,tensor=2", quantize=quantize)
    moejax.save(sharded, tmp_path / "saved é", format=format)
    quantize_options = ["--quantize", quantize] if quantize else []
    run_convert(source, tmp_path / "converted", "--format", format, *quantize_options)
    run_convert(tmp_path / "saved é", tmp_path / "reconverted", "--format", "safetensors")
    for name in ("saved é", "converted", "reconverted"):
        model = moejax.load(tmp_path / name, mesh="data=1")
        assert model.config == expected.config
        assert get_raw_bytes(model) == get_raw_bytes(expected)
    reloaded = moejax.load(tmp_path / "saved é", mesh=sharded.mesh)
    assert get_raw_bytes(reloaded) == get_raw_bytes(sharded)


@parametrize_formats
def test_convert_copies_or_dequantizes_gguf_blocks(make_checkpoint, tmp_path, format):
    file = write_gguf(make_checkpoint("mxfp4"), tmp_path / "m.gguf", dense_type=GGMLType.Q4_0)
    expected = moejax.load(file, mesh="data=1")
    run_convert(file, tmp_path / "copied", "--format", format)
    run_convert(file, tmp_path / "dequantized", "--format", format, "--expand")
    assert load_raw_bytes(tmp_path / "copied") == get_raw_bytes(expected)
    dequantized = moejax.load(tmp_path / "dequantized")
    assert_trees_equal(get_float32_weights(dequantized), get_float32_weights(expected))
    assert not json.loads((tmp_path / "dequantized/moejax.json").read_text())["packed"]


def test_tensorstore_output_has_the_published_layout(tmp_path):
    def open_array(directory, path):
        return ts.open({"driver": "zarr", "kvstore": f"file://{directory / path}"}).result()

    output_directory = tmp_path / "out"
    expected_directory = TINY_DIRECTORY / "tensorstore"
    run_convert(TINY_DIRECTORY / "hf", output_directory)
    actual_index = json.loads((output_directory / "tensorstore_index.json").read_text())
    expected_index = json.loads((expected_directory / "tensorstore_index.json").read_text())
    assert actual_index["prefixes"] == expected_index["prefixes"]
    assert actual_index.keys() == expected_index.keys()

    for entry in actual_index["prefixes"]["model"]:
        actual = open_array(output_directory, entry["path"]).read().result()
        expected = open_array(expected_directory, entry["path"]).read().result()
        assert_trees_equal(actual.view("u2"), expected.view("u2"))
    experts = open_array(output_directory, "model/model/layers/0/mlp/experts/up_proj/kernel")
    assert experts.chunk_layout.read_chunk.shape == (1, 64, 48)


def test_orbax_restores_output_with_and_without_target(tmp_path):
    model = moejax.load(TINY_DIRECTORY / "hf", mesh="expert=4,tensor=2")
    moejax.save(model, tmp_path / "out", format="orbax")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out")
    assert_trees_equal(restored["lm_head"]["kernel"], np.asarray(model.lm_head.kernel[...]))
    tree = nnx.to_pure_dict(nnx.state(model))
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", target)
    assert get_raw_bytes(restored) == get_raw_bytes(tree)


@pytest.mark.parametrize("case", ["square", "mxfp4", "granite"])
def test_safetensors_output_has_transformers_tensors(make_checkpoint, tmp_path, case):
    source = make_checkpoint(case)
    run_convert(source, tmp_path / "intermediate", "--format", "orbax")
    run_convert(tmp_path / "intermediate", tmp_path / "out", "--format", "safetensors")
    actual = load_file(tmp_path / "out/model.safetensors")
    expected = load_file(source / "model.safetensors")
    assert actual.keys() == expected.keys()
    assert get_raw_bytes(actual) == get_raw_bytes(expected)
    assert all(actual[name].shape == expected[name].shape for name in actual)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert ("quantization_config" in config) == (case == "mxfp4")


@parametrize_formats
def test_convert_copies_unsupported_family(tmp_path, format):
    generator = np.random.default_rng(0)
    source = shutil.copytree(DATA_DIRECTORY / "packed/mlx", tmp_path / "in")
    tensors = load_file(source / "model.safetensors") | {
        "scalar": np.array(3, "i8"),
        "mask": generator.random(9) > 0.5,
        "empty": np.zeros((0, 2), "f4"),
        "conv.weight": generator.random((600, 2, 3, 3), "f4"),
    }
    save_file(tensors, source / "model.safetensors")
    run_convert(source, tmp_path / "out", "--format", format)
    actual_weights = CheckpointReader(tmp_path / "out").weights
    expected_weights = CheckpointReader(source).weights
    assert len(actual_weights) == len(expected_weights) == 12
    for name, weight in actual_weights.items():
        expected = dequantize_weight(expected_weights[name.removeprefix("model/")])
        assert_trees_equal(dequantize_weight(weight).read(), expected.read())


def test_convert_keeps_config_of_unsupported_quantization(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    tensors = {"w.weight": np.ones((8, 8), ml_dtypes.float8_e4m3fn), "w.scale": np.ones(1, "f4")}
    save_file(tensors, source / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8"}, "dtype": "float32"}
    for name in ("config.json", "processor_config.json"):
        (source / name).write_text(json.dumps(config))
    run_convert(source, tmp_path / "out")
    for name in ("config.json", "processor_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text()) == config


def test_orbax_output_size_is_linear_in_array_count(tmp_path):
    generator = np.random.default_rng(0)

    def measure_output_bytes(array_count):
        directory = tmp_path / str(array_count)
        directory.mkdir()
        names = [generator.bytes(64).hex() for _ in range(array_count)]  # incompressible
        arrays = dict.fromkeys(names, ArraySpec((), np.dtype("f4"), ()))
        writer = orbax.OrbaxWriter(directory, arrays)
        for name in names:
            writer.write_chunk(name, (), np.ones((), "f4"))
        return sum(file.stat().st_size for file in directory.glob("d/*"))

    assert measure_output_bytes(200) < 8 * measure_output_bytes(50)  # quadratic would be 16 times


def test_save_copies_config_and_tokenizer_unless_overridden(
    tokenizer_checkpoint_directory, tmp_path
):
    source = tokenizer_checkpoint_directory
    edit_json(source / "config.json", lambda config: config.update(custom_key=[1]))
    model = moejax.load(source)
    tokenizer_json = (source / "tokenizer.json").read_bytes()
    shutil.rmtree(source)
    moejax.save(model, tmp_path / "first")
    assert (tmp_path / "first/tokenizer.json").read_bytes() == tokenizer_json
    assert json.loads((tmp_path / "first/config.json").read_text())["custom_key"] == [1]

    (tmp_path / "other").mkdir()
    tokenizer = write_byte_tokenizer(tmp_path / "other", ["<s>"])
    config = model.config.to_dict()
    moejax.save(
        model, tmp_path / "second", tokenizer=tokenizer, config=config | {"swiglu_limit": 5}
    )
    engine = moejax.Engine.load(tmp_path / "second")
    assert engine.model.config.swiglu_limit == 5
    assert list(engine.tokenizer.vocabulary.special_token_ids) == ["<s>"]
    with pytest.raises(moejax.MoejaxError, match="does not fit the config, at lm_head/kernel"):
        moejax.save(model, tmp_path / "third", config=config | {"vocab_size": 9})


def test_save_overwrites_only_a_checkpoint_and_only_on_request(tmp_path):
    directory = tmp_path / "out"
    moejax.save(make_small_model(0), directory)
    with pytest.raises(moejax.MoejaxError, match=r"pass overwrite=True \(--overwrite\)"):
        moejax.save(make_small_model(1), directory)
    for format in ("orbax", "safetensors", "tensorstore"):
        run_convert(directory, directory, "--format", format, "--overwrite")
        assert CheckpointReader(directory).format == format
        assert load_raw_bytes(directory) == get_raw_bytes(make_small_model(0))
    (directory / "notes.txt").touch()
    with pytest.raises(moejax.MoejaxError, match="would delete .*: notes.txt"):
        moejax.save(make_small_model(1), directory, overwrite=True)
    assert os.listdir(tmp_path) == ["out"]
    (tmp_path / "code/model").mkdir(parents=True)
    with pytest.raises(moejax.MoejaxError, match="contains no checkpoint"):
        moejax.save(make_small_model(1), tmp_path / "code", overwrite=True)


def test_overwrite_keeps_file_created_during_save(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with (
        pytest.raises(moejax.MoejaxError, match="would delete .*: adapter_model.safetensors"),
        atomic.write_directory_atomically(tmp_path, CHECKPOINT_OWNERSHIP, overwrite=True),
    ):
        (tmp_path / "adapter_model.safetensors").touch()
    assert len(os.listdir(tmp_path)) == 2


def read_chunk_bytes(directory, format):
    """Returns the stored bytes of one chunk of each array, by name."""
    if format == "safetensors":
        tensors = load_file(directory / "model.safetensors")
        return {name: array.tobytes() for name, array in tensors.items()}
    url = f"file://{directory}/"
    store = ts.KvStore.open({"driver": "ocdbt", "base": url} if format == "orbax" else url).result()
    chunk_key = re.compile(r"(.*?)/(c/[\d/]+|\d+(\.\d+)*)")
    matches = (chunk_key.fullmatch(key.decode()) for key in store.list().result())
    return {match[1].replace(".", "/"): store[match[0]] for match in matches if match}


@parametrize_formats
def test_load_names_tensor_with_flipped_bit(make_checkpoint, tmp_path, format):
    directory = tmp_path / "out"
    moejax.save(moejax.load(make_checkpoint("mxfp4"), mesh="data=1"), directory, format=format)
    contents = {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
    chunks = read_chunk_bytes(directory, format)
    large_chunks = sorted((name, chunk) for name, chunk in chunks.items() if len(chunk) > 1000)
    assert len(large_chunks) > 12
    for bit_index, (name, chunk) in enumerate(large_chunks[::2]):
        file = next(file for file, content in contents.items() if chunk in content)
        corrupted = bytearray(contents[file])
        corrupted[corrupted.index(chunk) + len(chunk) * 2 // 3] ^= 1 << bit_index % 8
        file.write_bytes(corrupted)
        with pytest.raises(moejax.MoejaxError, match=f"{name} is .*corrupt"):
            moejax.load(directory, mesh="expert=2,tensor=2")
        file.write_bytes(contents[file])


def test_load_rejects_newer_format_version(tmp_path):
    moejax.save(make_small_model(), tmp_path / "out")
    edit_json(tmp_path / "out/moejax.json", lambda metadata: metadata.update(version=2))
    with pytest.raises(moejax.MoejaxError, match="version 2.*upgrade"):
        moejax.load(tmp_path / "out")


@parametrize_formats
def test_load_reads_format_version_1(format):
    model = moejax.load(DATA_DIRECTORY / "version-1" / format, mesh="data=1")
    expected = dict(np.load(DATA_DIRECTORY / "version-1/expected.npz"))
    assert_trees_equal(get_float32_weights(model), expected)


# The fault is "disk-full", or "MODULE FUNCTION COUNT": the process kills itself at that call.
FAULTY_SAVE_SCRIPT = """
import importlib, os, resource, signal, sys, moejax

model = moejax.random_model(moejax.GptOssConfig.tiny(num_hidden_layers=1), seed=1, mesh="data=1")
output_directory, format, fault = sys.argv[1:]
if fault == "disk-full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
else:
    module_name, function_name, call_count = fault.split()
    module = importlib.import_module(module_name)
    function = getattr(module, function_name)
    remaining_calls = int(call_count)

    def call_or_kill(*args, **kwargs):
        global remaining_calls
        remaining_calls -= 1
        if not remaining_calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(module, function_name, call_or_kill)
moejax.save(model, output_directory, format=format, overwrite=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "fault", "expected_seed"),
    [
        ("tensorstore", "moejax.saving.stream compute_checksum 20", 0),
        ("tensorstore", "shutil rmtree 3", 1),
        ("tensorstore", "disk-full", 0),
        ("orbax", "moejax.checkpoint.formats.orbax encode_json 2", 0),
        ("orbax", "disk-full", 0),
        ("safetensors", "moejax.files.staging _replace_directory 1", 0),
        ("safetensors", "disk-full", 0),
    ],
)
def test_interrupted_save_leaves_one_complete_checkpoint(tmp_path, format, fault, expected_seed):
    directory = tmp_path / "out"
    moejax.save(make_small_model(0), directory)
    command = [sys.executable, "-c", FAULTY_SAVE_SCRIPT, directory, format, fault]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if fault == "disk-full":
        assert "MoejaxError: cannot write" in process.stderr
        assert "File too large" in process.stderr
        assert os.listdir(tmp_path) == ["out"]
    else:
        assert process.returncode == -signal.SIGKILL
    assert load_raw_bytes(directory) == get_raw_bytes(make_small_model(expected_seed))
    moejax.save(make_small_model(2), directory, overwrite=True)
    assert os.listdir(tmp_path) == ["out"]


def test_atomic_write_tolerates_file_system_without_fsync(tmp_path, monkeypatch):
    def reject_fsync(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", reject_fsync)
    with atomic.write_directory_atomically(tmp_path / "out", CHECKPOINT_OWNERSHIP, overwrite=False):
        pass
    assert os.listdir(tmp_path) == ["out"]


def test_failed_rename_without_atomic_swap_restores_old_checkpoint(tmp_path, monkeypatch):
    directory = tmp_path / "out"
    moejax.save(make_small_model(0), directory)
    monkeypatch.setattr(staging.ctypes, "CDLL", lambda _: None)
    moejax.save(make_small_model(1), directory, overwrite=True)
    rename = os.rename
    failing_names = ["new"]

    def simulate_failing_rename(source, destination):
        if os.path.basename(source) in failing_names:
            raise OSError(errno.EIO, "Input/output error")
        rename(source, destination)

    monkeypatch.setattr(os, "rename", simulate_failing_rename)
    with pytest.raises(moejax.MoejaxError, match="Input/output error"):
        moejax.save(make_small_model(2), directory, overwrite=True)
    assert load_raw_bytes(directory) == get_raw_bytes(make_small_model(1))

    # If the rollback fails too, the old checkpoint stays in the staging directory.
    failing_names.append("old")
    with pytest.raises(moejax.MoejaxError, match="Input/output error"):
        moejax.save(make_small_model(2), directory, overwrite=True)
    [backup_directory] = tmp_path.glob(".out.partial-*/old")
    assert load_raw_bytes(backup_directory) == get_raw_bytes(make_small_model(1))


PEAK_MEMORY_SCRIPT = r"""
import re, sys, moejax
from moejax.cli.main import main
from moejax.loading import restore

def read_status_bytes(key):
    return 1024 * int(re.search(key + r":\s*(\d+)", open("/proc/self/status").read())[1])

def print_peak_increase(function, *args):
    open("/proc/self/clear_refs", "w").write("5")
    initial_bytes = read_status_bytes("VmRSS")
    function(*args)
    print(read_status_bytes("VmHWM") - initial_bytes, file=sys.stderr)

root, warmup_source = sys.argv[1:]
restore.STAGING_BYTES = 64 << 20
model = moejax.load(f"{root}/0", mesh="data=2,expert=4,tensor=2", progress=False)
moejax.save(moejax.load(warmup_source), f"{root}/warmup")
print_peak_increase(moejax.save, model, f"{root}/saved")
for index, format in enumerate(["safetensors", "orbax", "tensorstore"]):
    command = ["convert", f"{root}/{index}", f"{root}/{index + 1}", "--format", format]
    print_peak_increase(main, command)
moejax.add_lora(model)
moejax.save_adapter(model, f"{root}/lora")
merge_command = ["convert", f"{root}/3", f"{root}/4", "--adapter", f"{root}/lora", "--overwrite"]
for command in (merge_command, [*merge_command, "--quantize", "mxfp4"]):
    assert main(command) == 0  # compiles
    print_peak_increase(main, command)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_save_convert_and_merge_stay_within_staging_budget(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 16}
    write_random_checkpoint(tmp_path / "0", moejax.GptOssConfig.tiny(num_hidden_layers=8, **sizes))
    # By default glibc caches freed blocks of this size for each thread, which inflates the peak.
    environment = {"JAX_NUM_CPU_DEVICES": 16, "MALLOC_MMAP_THRESHOLD_": 1 << 17}
    process = run_python("-c", PEAK_MEMORY_SCRIPT, tmp_path, TINY_DIRECTORY / "hf", **environment)
    peaks = [int(line) for line in process.stderr.splitlines() if line.isdecimal()]
    assert len(peaks) == 6
    assert max(peaks) < 64 << 20  # for 400 MB of weights
