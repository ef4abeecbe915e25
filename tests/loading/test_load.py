"""A load opens its checkpoint once, and downloads weights only when a stage needs them."""

import collections
import shutil

import httpx2
import huggingface_hub
import pytest

import moejax
from moejax.checkpoint.formats.registry import FORMATS
from moejax.checkpoint.reader import CheckpointReader
from moejax.files import hub
from moejax.loading.load import LoadOptions, load_model, plan_model
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.utils import memory
from tests.support.cases import TINY_DIRECTORY
from tests.support.fake_servers import FakeHub
from tests.support.helpers import assert_trees_equal, get_float32_weights, write_byte_tokenizer
from tests.support.writers import write_gguf

REPOSITORY = "some/one"
OPTIONS = LoadOptions(mesh="data=1")


def count_calls(monkeypatch, counts, owner, name):
    function = getattr(owner, name)

    def call_with_count(*args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_with_count)


@pytest.fixture
def call_counts(monkeypatch):
    """Counts the checkpoints that are opened, as `__init__`, and their header reads."""
    counts = collections.Counter()
    count_calls(monkeypatch, counts, CheckpointReader, "__init__")
    for format in FORMATS.values():
        count_calls(monkeypatch, counts, type(format), "read_index")
    return counts


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Serves the tiny model to the Hub's client, with no socket."""
    directory = write_byte_tokenizer(shutil.copytree(TINY_DIRECTORY / "hf", tmp_path / "model"))
    server = FakeHub(directory)
    client = httpx2.Client(transport=httpx2.WSGITransport(server))
    monkeypatch.setattr(huggingface_hub.utils._http, "_GLOBAL_CLIENT", client)
    monkeypatch.setattr(huggingface_hub.utils._http, "close_session", lambda: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_RESOLVED", {})
    return server


@pytest.mark.parametrize("load", [moejax.load, moejax.Engine.load], ids=["model", "engine"])
@pytest.mark.parametrize("name", ["tensorstore", "hf"])
def test_load_reads_header_once(call_counts, name, load):
    load(TINY_DIRECTORY / name, mesh="data=1")
    assert call_counts == {"__init__": 1, "read_index": 1}


def test_engine_load_reads_gguf_header_once(make_checkpoint, tmp_path, call_counts):
    file = write_gguf(make_checkpoint("mxfp4"), tmp_path / "model.gguf")
    call_counts.clear()
    moejax.Engine.load(file, mesh="data=1")
    assert call_counts == {"__init__": 1, "read_index": 1}


@pytest.mark.slow
def test_generate_command_reads_header_once(tokenizer_checkpoint_directory, run_cli, call_counts):
    options = ("Hello", "--max-tokens", 1, "--mesh", "data=1")
    run_cli("generate", tokenizer_checkpoint_directory, *options)
    assert call_counts == {"__init__": 1, "read_index": 1}


def test_with_recipe_shares_header_and_keeps_original_recipe(call_counts):
    checkpoint = ModelCheckpoint(TINY_DIRECTORY / "hf")
    names = checkpoint.retained_weights.keys()
    copy = checkpoint.with_recipe({"rules": [], "drop_prefixes": ["lm_head"]})
    assert copy.dropped_weights.keys() == {"lm_head.weight"}
    assert copy.retained_weights.keys() == names - {"lm_head.weight"}
    assert not checkpoint.dropped_weights
    assert call_counts == {"__init__": 1, "read_index": 1}


def test_hub_weights_are_downloaded_only_by_load_model(hub_server, tiny_model):
    checkpoint = ModelCheckpoint(REPOSITORY)
    read_tokenizer(checkpoint)
    assert plan_model(checkpoint, OPTIONS).is_abstract
    assert "model.safetensors" not in hub_server.downloaded_files
    model = load_model(checkpoint, OPTIONS)
    assert hub_server.downloaded_files.count("model.safetensors") == 1
    assert hub_server.downloaded_files.count("config.json") == 1
    assert_trees_equal(get_float32_weights(model), get_float32_weights(tiny_model))


def test_load_rejects_oversized_model_before_download(hub_server, monkeypatch):
    monkeypatch.setattr(memory, "get_min_free_bytes", lambda _: 0)
    with pytest.raises(moejax.MoejaxError, match="the model is too large"):
        moejax.load(REPOSITORY, mesh="data=1")
    assert "model.safetensors" not in hub_server.downloaded_files


def test_load_downloads_from_hub_without_range_support(hub_server, tiny_model):
    hub_server.supports_ranges = False
    model = moejax.load(REPOSITORY, mesh="data=1")
    assert_trees_equal(get_float32_weights(model), get_float32_weights(tiny_model))
