"""Jobs of two processes on loopback, each with two simulated devices."""

import contextlib
import dataclasses
import datetime
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore as ts

import moejax
from moejax.cli.main import main
from moejax.text import conversation
from tests.support.cases import TINY_DIRECTORY
from tests.support.helpers import (
    ROOT,
    assert_trees_equal,
    assert_weights_close,
    get_float32_weights,
    write_byte_tokenizer,
)

pytestmark = pytest.mark.slow

GENERATE_SCRIPT = ROOT / "scripts/generate.py"
MAIN_SCRIPT = ROOT / "moejax/__main__.py"
GENERATE_OPTIONS = ["--raw", "--dtype", "float32", "--max-tokens", "12", "--ignore-eos", "--json"]
TIMEOUT_SECONDS = 240


@dataclasses.dataclass
class Worker:
    """A process whose working directory simulates a disk that no other host can access."""

    process: subprocess.Popen
    directory: Path

    def wait_for_exit(self, timeout=TIMEOUT_SECONDS):
        return self.process.wait(timeout)

    def read_file(self, name):
        return (self.directory / name).read_text(encoding="utf-8", errors="replace")


@pytest.fixture
def host_directories(tmp_path):
    directories = [tmp_path / f"host{rank}" for rank in range(2)]
    for directory in directories:
        directory.mkdir()
        (directory / "stdin").touch()
    return directories


@pytest.fixture
def start_worker(host_directories):
    """A function of `(rank, script, *arguments)` that starts one of the two processes."""
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
    environment = {name: os.environ[name] for name in os.environ if "_proxy" not in name.lower()}
    environment |= {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_COMPILATION_CACHE_DIR": "cache",
    }

    def start_process(rank, *arguments):
        directory = host_directories[rank]
        command = [sys.executable, ROOT / "tests/support/distributed_worker.py", "counts"]
        command += [*arguments, "--coordinator", address, "--processes", 2, "--process-id", rank]
        streams = {
            name: stack.enter_context((directory / name).open(mode))
            for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items()
        }
        process = subprocess.Popen(
            list(map(str, command)), cwd=directory, env=environment, **streams
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return Worker(process, directory)

    with contextlib.ExitStack() as stack:
        yield start_process


@pytest.fixture
def run_job(start_worker):
    def run_workers(*arguments, expected_status=0):
        workers = [start_worker(rank, *arguments) for rank in range(2)]
        statuses = [worker.wait_for_exit() for worker in workers]
        assert statuses == [expected_status] * 2, [worker.read_file("stderr") for worker in workers]
        return workers

    return run_workers


@pytest.fixture
def safetensors_directory(tmp_path):
    return write_byte_tokenizer(shutil.copytree(TINY_DIRECTORY / "hf", tmp_path / "hf"))


@pytest.fixture
def chunked_directory(tokenizer_checkpoint_directory):
    """A checkpoint with about four chunks along every axis, so that shards need different ones."""
    for metadata_file in tokenizer_checkpoint_directory.glob("model/**/.zarray"):
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(metadata_file.parent)}}
        array = ts.open(spec).result().read().result()
        chunk_shape = [max(1, size // 4) for size in array.shape]
        spec["metadata"] = {"chunks": chunk_shape, "compressor": None}
        spec["store_data_equal_to_fill_value"] = True
        shutil.rmtree(metadata_file.parent)
        store = ts.open(spec, create=True, shape=array.shape, dtype=array.dtype).result()
        store.write(array).result()
    return tokenizer_checkpoint_directory


def load_single_device_engine(source):
    return moejax.Engine.load(source, mesh="data=1", dtype="float32")


def load_weights(source, **options):
    return get_float32_weights(moejax.load(source, **options))


def compute_host_fraction(model):
    """Returns the fraction of the weights on one of two hosts: replicas, and half of the rest."""
    arrays = jax.tree.leaves(model)
    host_size = sum(
        array.size if array.sharding.is_fully_replicated else array.size / 2 for array in arrays
    )
    return host_size / sum(array.size for array in arrays)


@pytest.mark.parametrize(
    ("fixture_name", "file_pattern", "counter_name"),
    [
        ("chunked_directory", "model/**/*", "file_bytes"),
        ("safetensors_directory", "*.safetensors", "copied_bytes"),
    ],
    ids=["chunked", "safetensors"],
)
def test_job_matches_single_device_and_each_process_reads_its_shards(
    run_job, host_directories, request, fixture_name, file_pattern, counter_name
):
    directory = request.getfixturevalue(fixture_name)
    prompt = "Only the first has this"
    (host_directories[0] / "stdin").write_text(prompt)
    main_worker, other_worker = run_job(GENERATE_SCRIPT, directory, "-", *GENERATE_OPTIONS)
    engine = load_single_device_engine(directory)
    [expected] = engine.generate(prompt, max_tokens=12, ignore_eos=True)
    assert json.loads(main_worker.read_file("stdout"))["tokens"] == expected.tokens
    assert "devices: 4 x cpu; mesh: data=1,expert=4,tensor=1" in main_worker.read_file("stderr")
    assert other_worker.read_file("stdout") == ""
    assert other_worker.read_file("stderr") == ""

    files = filter(Path.is_file, directory.glob(file_pattern))
    stored_bytes = sum(file.stat().st_size for file in files)
    expected_fraction = compute_host_fraction(moejax.load(directory, mesh="expert=4"))
    assert expected_fraction < 0.6
    for worker in (main_worker, other_worker):
        read_bytes = json.loads(worker.read_file("counts"))[counter_name]
        assert read_bytes / stored_bytes == pytest.approx(expected_fraction, abs=0.03)


@pytest.mark.parametrize(
    "mesh", ["data=2,tensor=2", pytest.param("tensor=4", marks=pytest.mark.exhaustive), "data=3"]
)
def test_job_samples_single_device_tokens_on_any_mesh(run_job, chunked_directory, mesh):
    options = [*GENERATE_OPTIONS, "--temperature", 1, "--seed", 3, "--mesh", mesh]
    main_worker, _ = run_job(GENERATE_SCRIPT, chunked_directory, "Hi", *options)
    engine = load_single_device_engine(chunked_directory)
    [expected] = engine.generate("Hi", max_tokens=12, ignore_eos=True, temperature=1, seed=3)
    assert json.loads(main_worker.read_file("stdout"))["tokens"] == expected.tokens


@pytest.mark.exhaustive
def test_job_repeats_its_output_with_warm_compilation_cache(
    run_job, host_directories, tokenizer_checkpoint_directory
):
    """Only process 0 writes JAX's cache, so in the second run only the other one compiles."""
    command = [GENERATE_SCRIPT, tokenizer_checkpoint_directory, "Hi", *GENERATE_OPTIONS]
    first_output = run_job(*command)[0].read_file("stdout")
    second_output = run_job(*command)[0].read_file("stdout")
    assert first_output != ""
    assert second_output == first_output
    assert list(host_directories[0].glob("cache/jit_model_step*"))
    assert not list(host_directories[1].glob("cache/jit_model_step*"))


def test_python_api_matches_single_process(
    run_job, safetensors_directory, host_directories, tmp_path, monkeypatch
):
    workers = run_job(ROOT / "tests/support/distributed_job.py", safetensors_directory, tmp_path)
    reports = [json.loads(worker.read_file("stdout").splitlines()[-1]) for worker in workers]
    report, other_report = reports
    assert other_report.pop("local_mesh_size") == 2
    assert [name.split(".")[1] for name in report.pop("staging_names")] == ["shared", "local"]
    assert [name.split(".")[1] for name in other_report.pop("staging_names")] == ["local"]
    assert report == other_report

    engine = load_single_device_engine(safetensors_directory)
    assert report["mesh"] == {"data": 1, "expert": 4, "tensor": 1}
    np.testing.assert_allclose(report["logits"], engine.model([[5, 6, 7]]), atol=1e-4)
    assert report["sampled_tokens"][0] != report["sampled_tokens"][1]
    [constrained] = engine.generate("ab" * 20, json_schema={"const": "ab" * 9}, max_tokens=14)
    assert report["constrained_tokens"] == [constrained.tokens] * 3
    assert report["reused_token_count"] > 0
    assert report["accepted_token_count"] > 0
    clock = types.SimpleNamespace(now=lambda: datetime.date(2029, 1, 1))
    monkeypatch.setattr(conversation, "datetime", types.SimpleNamespace(datetime=clock))
    reply = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=4)
    assert report["chat"] == dataclasses.asdict(reply)
    with pytest.warns(UserWarning, match="quantization changed them"):
        quantized_model = moejax.load(safetensors_directory, mesh="data=1", quantize="mxfp4")
    assert report["packing_error"] == pytest.approx(quantized_model.packing_error)

    expected_errors = {
        "prompts": "processes 0 and 1 differ in prompts:",
        "max_tokens": "processes 0 and 1 differ in max_tokens:",
        "token": "process 1: token id 9999 is out of range",
        "tokens": "processes 0 and 1 differ in tokens:",
        "source": "process 1: /nowhere does not exist",
        "dtype": "processes 0 and 1 differ in dtype:",
        "mesh": "invalid mesh: data=1,expert=2,tensor=1 leaves 1 of the 2 processes",
        "save": f"process 0: {tmp_path / 'safetensors'} is not an empty directory",
        "seed": "processes 0 and 1 differ in seed:",
        "weights": "processes loaded different values of model/layers/1/mlp/router/kernel",
        "revision": "processes have different revisions of some/one",
    }
    for case, expected_prefix in expected_errors.items():
        assert report["errors"][case].startswith(expected_prefix)

    expected = load_weights(safetensors_directory, mesh="data=1", quantize="attention=W5/g16")
    for format in ("tensorstore", "safetensors"):
        assert_trees_equal(load_weights(tmp_path / format, mesh="data=1"), expected)

    config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
    expected = get_float32_weights(moejax.random_model(config, mesh="data=1"))
    for directory in (tmp_path / "shared", *(host / "local" for host in host_directories)):
        assert_trees_equal(load_weights(directory, mesh="data=1"), expected)
    assert not list(tmp_path.rglob(".*partial*"))


def test_job_resumes_from_files_on_main_host_only(
    run_job, host_directories, tokenizer_checkpoint_directory, tmp_path
):
    prompts_file = host_directories[0] / "prompts.jsonl"
    prompts_file.write_text(
        "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in ("a", "bc", "def"))
    )
    expected_file = tmp_path / "expected.jsonl"
    options = ["--input", str(prompts_file), "--output", str(expected_file), "--mesh", "data=1"]
    assert main(["generate", str(tokenizer_checkpoint_directory), *options, *GENERATE_OPTIONS]) == 0
    expected = expected_file.read_bytes()
    results_file = host_directories[0] / "results.jsonl"
    results_file.write_bytes(expected[: expected.index(b"\n") + 20])

    options = ["--input", "prompts.jsonl", "--output", "results.jsonl", *GENERATE_OPTIONS]
    main_worker, _ = run_job(GENERATE_SCRIPT, tokenizer_checkpoint_directory, *options)
    assert "already has 1 of 3 results" in main_worker.read_file("stderr")
    assert results_file.read_bytes() == expected
    assert not (host_directories[1] / "results.jsonl").exists()


def test_job_rejects_different_commands(start_worker, tokenizer_checkpoint_directory):
    workers = [
        start_worker(rank, GENERATE_SCRIPT, tokenizer_checkpoint_directory, f"Prompt {rank}")
        for rank in range(2)
    ]
    for worker in workers:
        assert worker.wait_for_exit() == 1
        [line] = worker.read_file("stderr").splitlines()
        assert "differ in prompt:" in line
        assert "--no-distributed" in line


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [("input", "prompts is not the same"), ("weights", "a chunk of model/lm_head/kernel")],
    ids=["input", "weights"],
)
def test_error_in_one_process_is_printed_by_all(
    run_job, host_directories, tokenizer_checkpoint_directory, fault, expected_message
):
    for rank, directory in enumerate(host_directories):
        shutil.copytree(tokenizer_checkpoint_directory, directory / "model")
        token_id = rank if fault == "input" else 1
        (directory / "prompts").write_text(json.dumps({"prompt": [token_id]}))
    (host_directories[1] / "model/model/lm_head/kernel/0.0").unlink()
    for worker in run_job(GENERATE_SCRIPT, "model", "--input", "prompts", expected_status=1):
        assert f"moejax: error: process 1: {expected_message}" in worker.read_file("stderr")


@pytest.mark.exhaustive
def test_bench_reports_all_devices_from_main_process(run_job):
    options = ["--prompt-tokens", 9, "--max-tokens", 6, "--json"]
    options += ["--write-random", "--like", TINY_DIRECTORY / "hf"]
    main_worker, other_worker = run_job(MAIN_SCRIPT, "bench", "random", *options)
    assert json.loads(main_worker.read_file("stdout"))["devices"] == "4 x cpu"
    assert other_worker.read_file("stdout") == ""
    assert other_worker.read_file("stderr") == ""


@pytest.mark.parametrize(
    ("failed_rank", "signal_number"),
    [
        (0, signal.SIGKILL),
        pytest.param(1, signal.SIGKILL, marks=pytest.mark.exhaustive),
        (0, signal.SIGINT),
        pytest.param(1, signal.SIGTERM, marks=pytest.mark.exhaustive),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.exhaustive),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.exhaustive),
    ],
)
def test_process_exits_when_its_peer_dies(
    start_worker, tokenizer_checkpoint_directory, failed_rank, signal_number
):
    """SIGSTOP simulates a host that loses power: its connections stay open but send nothing."""
    command = [GENERATE_SCRIPT, tokenizer_checkpoint_directory, "Hi", "--raw", "--ignore-eos"]
    command += ["--max-tokens", 100000, "--host-timeout", 20]
    workers = [start_worker(rank, *command) for rank in range(2)]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not workers[0].read_file("stdout"):
        assert time.monotonic() < deadline
        assert workers[0].process.poll() is None
        time.sleep(0.05)
    failed_process = workers[failed_rank].process
    failed_process.send_signal(signal_number)
    # Python drops an interrupt that arrives in JAX's garbage collector callback, so repeat it.
    while signal_number == signal.SIGINT and failed_process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(1)
        failed_process.send_signal(signal_number)
    remaining_worker = workers[1 - failed_rank]
    assert remaining_worker.wait_for_exit(timeout=60) != 0
    stderr = remaining_worker.read_file("stderr")
    assert "moejax: error: process" in stderr or "Terminating process" in stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_process_exits_when_its_peer_never_connects(
    start_worker, tokenizer_checkpoint_directory, rank
):
    arguments = [tokenizer_checkpoint_directory, "Hi", "--host-timeout", 3]
    worker = start_worker(rank, GENERATE_SCRIPT, *arguments)
    assert worker.wait_for_exit(timeout=60) != 0
    assert "DEADLINE_EXCEEDED" in worker.read_file("stderr")


WRITER_PROGRAM = """
import os, sys, time, pathlib, moejax
from moejax.tools import random_checkpoint

directory = pathlib.Path(sys.argv[1])
seed = int(sys.argv[2])
write_files = random_checkpoint._write_files

def write_and_wait_for_peer(*arguments):
    write_files(*arguments)
    if sys.argv[3] == "crash":
        os._exit(9)
    (directory.parent / f"ready{seed}").touch()
    while len(list(directory.parent.glob("ready*"))) < 2:
        time.sleep(0.01)

random_checkpoint._write_files = write_and_wait_for_peer
config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
random_checkpoint.write_random_checkpoint(directory, config, seed)
"""


def test_concurrent_writers_commit_one_checkpoint_and_crashed_writer_commits_none(tmp_path):
    directory = tmp_path / "checkpoint"

    def start_writer(seed, mode):
        command = [sys.executable, "-c", WRITER_PROGRAM, directory, str(seed), mode]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    assert start_writer(0, "crash").wait(TIMEOUT_SECONDS) == 9
    assert not directory.exists()
    writers = [start_writer(seed, "commit") for seed in range(2)]
    stderrs = [writer.communicate(timeout=TIMEOUT_SECONDS)[1] for writer in writers]
    [committed_seed] = [seed for seed, writer in enumerate(writers) if writer.returncode == 0]
    assert "another process wrote" in stderrs[1 - committed_seed]
    config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
    expected = moejax.random_model(config, seed=committed_seed, mesh="data=1")
    assert_trees_equal(load_weights(directory, mesh="data=1"), get_float32_weights(expected))


@pytest.mark.exhaustive
def test_finetune_job_matches_single_device(run_job, tokenizer_checkpoint_directory, tmp_path):
    data_file = tmp_path / "data.jsonl"
    texts = [f"{number} squared is {number * number}." for number in range(40)]
    data_file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["finetune", tokenizer_checkpoint_directory, data_file, "--dtype", "float32"]
    command += ["--steps", 3, "--length", 32, "--batch-size", 3]
    command += ["--optimizer", "sgd", "--learning-rate", 1]
    run_job(MAIN_SCRIPT, *command, tmp_path / "distributed", "--mesh", "data=2,expert=2")
    assert main([*map(str, command), str(tmp_path / "single"), "--mesh", "data=1"]) == 0
    actual = load_weights(tokenizer_checkpoint_directory, adapter=tmp_path / "distributed")
    expected = load_weights(tokenizer_checkpoint_directory, adapter=tmp_path / "single")
    assert_weights_close(actual, expected, 1e-4)
