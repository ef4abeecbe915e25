import atexit
import gc
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

# Compiling is most of a run, so its processes share a cache. JAX reads these as it is imported.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
if "MOEJAX_TEST_CACHE" not in os.environ:
    os.environ["MOEJAX_TEST_CACHE"] = tempfile.mkdtemp(prefix="moejax-tests-")
    atexit.register(shutil.rmtree, os.environ["MOEJAX_TEST_CACHE"], ignore_errors=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["MOEJAX_TEST_CACHE"]

import hypothesis
import jax
import numpy as np
import pytest

import moejax
from moejax.cli.main import main
from moejax.generation import kv_cache_pool, step
from moejax.generation.speculative import SpeculationPolicy
from moejax.layers import kv_cache
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY, write_case
from tests.support.helpers import record_compilations, write_byte_tokenizer

hypothesis.settings.register_profile(
    "deterministic", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("deterministic")


def pytest_configure(config):
    """Selects the devices, before any test starts JAX's backends."""
    if config.option.markexpr == "accelerator":
        # By default, the first worker would take most of a GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for subprocesses
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 16)


@pytest.fixture(scope="session")
def recent_compilations():
    with record_compilations() as compilations:
        yield compilations


@pytest.fixture(autouse=True)
def limit_memory_mappings(recent_compilations):
    """Frees compiled programs before their code exceeds Linux's 65,530 mappings in a process."""
    if len(recent_compilations) < 5 or sys.platform != "linux":
        return
    recent_compilations.clear()
    if Path("/proc/self/maps").read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def transformers_golden():
    return dict(np.load(DATA_DIRECTORY / "transformers.npz"))


@pytest.fixture(scope="session")
def tiny_golden():
    return dict(np.load(TINY_DIRECTORY / "expected.npz"))


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """A function that writes one of the random cases to a new directory."""
    return lambda name, seed=0: write_case(name, tmp_path_factory.mktemp(name), seed)


@pytest.fixture
def tiny_model():
    return moejax.load(TINY_DIRECTORY / "tensorstore", mesh="data=1", dtype="float32")


@pytest.fixture
def checkpoint_directory(tmp_path):
    """A copy of the tiny tensorstore checkpoint that a test may modify."""
    return shutil.copytree(TINY_DIRECTORY / "tensorstore", tmp_path / "tiny ckpt é")


@pytest.fixture
def tokenizer_checkpoint_directory(checkpoint_directory):
    return write_byte_tokenizer(checkpoint_directory)


@pytest.fixture
def force_speculation(monkeypatch):
    """Makes the engine verify every draft token, whatever it costs."""
    monkeypatch.setattr(SpeculationPolicy, "should_use_speculation", lambda *_: True)
    monkeypatch.setattr(SpeculationPolicy, "_estimate_cost", lambda *_: 1e12)


@pytest.fixture
def small_pages(monkeypatch):
    """Gives attention pages 8 positions, so that short sequences cross many page boundaries."""
    caches = (step._get_cache_groups, kv_cache_pool.build_copy_function)
    monkeypatch.setattr(kv_cache, "ATTENTION_PAGE_SIZE", 8)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command successfully, and returns its output, parsed for --json."""

    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 0
        stdout = capsys.readouterr().out
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command
