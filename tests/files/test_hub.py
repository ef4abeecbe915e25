"""Hub repositories, through the Hub's own client and a fake server that uses no socket."""

import json
import shutil

import httpx2
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.files import hub
from moejax.loading.model_checkpoint import read_config
from moejax.loading.tokenizer import load_tokenizer
from tests.support.cases import TINY_DIRECTORY
from tests.support.fake_servers import FakeHub
from tests.support.helpers import write_byte_tokenizer

REPOSITORY = "some/one"
FIRST_REVISION = "a" * 40
SECOND_REVISION = "b" * 40
STOP_TOKENS = (7, 9)


class Connection:
    """Connects the client to `server`, unless the network is down or a file is unreachable."""

    def __init__(self, server):
        self.transport = httpx2.WSGITransport(server)
        self.is_down = False
        self.unreachable_file = None

    def handle_request(self, request):
        if self.is_down or request.url.path.endswith(f"/{self.unreachable_file}"):
            raise httpx2.ConnectError("the network is down")
        return self.transport.handle_request(request)


@pytest.fixture
def server(tmp_path, monkeypatch):
    for number in (1, 2):
        directory = tmp_path / str(number)
        directory.mkdir()
        for name in ("w [1].safetensors", "other.safetensors"):
            save_file({"w": np.full(2, number)}, directory / name)
        (directory / "config.json").write_text(json.dumps({"number": number}))
        index = {"weight_map": {"w": "w [1].safetensors"}}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    server = FakeHub(tmp_path / "1")
    server.connection = Connection(server)
    client = httpx2.Client(transport=server.connection)
    monkeypatch.setattr(huggingface_hub.utils._http, "_GLOBAL_CLIENT", client)
    monkeypatch.setattr(huggingface_hub.utils._http, "close_session", lambda: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_RESOLVED", {})
    monkeypatch.setattr("time.sleep", lambda _: None)
    return server


@pytest.fixture
def model_directory(server, tmp_path):
    """The first revision becomes a full model, whose stop tokens are in its generation config."""
    directory = write_byte_tokenizer(shutil.copytree(TINY_DIRECTORY / "hf", tmp_path / "model"))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKENS}))
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    server.revisions[FIRST_REVISION] = directory
    return directory


def clear_revision_cache():
    hub._RESOLVED.clear()


def simulate_offline_start(server):
    clear_revision_cache()
    server.connection.is_down = True


def assert_has_revision(checkpoint, number):
    assert checkpoint.read_json("config.json") == {"number": number}
    assert checkpoint.tensors["w"].read().tolist() == [number, number]


def test_process_keeps_first_revision(server, tmp_path):
    checkpoint = CheckpointReader(REPOSITORY)
    server.revisions[SECOND_REVISION] = tmp_path / "2"
    assert_has_revision(checkpoint, 1)
    assert_has_revision(CheckpointReader(REPOSITORY), 1)
    assert "other.safetensors" not in server.downloaded_files


def test_unreachable_hub_uses_cached_revision_and_names_it(server):
    assert_has_revision(CheckpointReader(REPOSITORY), 1)
    simulate_offline_start(server)
    with pytest.warns(UserWarning, match=f"cached revision {FIRST_REVISION:.12} of {REPOSITORY}"):
        assert_has_revision(CheckpointReader(REPOSITORY), 1)
    assert huggingface_hub.try_to_load_from_cache(REPOSITORY, "config.json")
    with pytest.raises(moejax.MoejaxError, match="some/other .* the network is down"):
        CheckpointReader("some/other")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("is_cached", [False, True])
def test_transient_error_is_retried_and_selects_newest_revision(
    server, tmp_path, status, is_cached
):
    if is_cached:
        assert_has_revision(CheckpointReader(REPOSITORY), 1)
    clear_revision_cache()
    server.revisions[SECOND_REVISION] = tmp_path / "2"
    server.error_statuses = [status] * 2
    assert_has_revision(CheckpointReader(REPOSITORY), 2)


def test_persistent_rate_limit_does_not_select_cached_revision(server):
    assert_has_revision(CheckpointReader(REPOSITORY), 1)
    clear_revision_cache()
    server.error_statuses = [429] * 100
    with pytest.raises(moejax.MoejaxError, match="request rate.*HF_HUB_OFFLINE=1"):
        CheckpointReader(REPOSITORY)


def test_private_repository_error_keeps_its_explanation(server):
    server.error_statuses = [401]
    with pytest.raises(moejax.MoejaxError, match="401 .*private or gated"):
        CheckpointReader(REPOSITORY)


@pytest.mark.filterwarnings("ignore:using the cached revision")
@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_partial_cache_is_rejected_offline(server, model_directory, name):
    expected = moejax.load(REPOSITORY, mesh="data=1")
    simulate_offline_start(server)
    actual = moejax.load(REPOSITORY, mesh="data=1")
    assert set(STOP_TOKENS) <= actual.config.stop_tokens
    assert (
        actual.checkpoint_metadata.auxiliary_files == expected.checkpoint_metadata.auxiliary_files
    )

    (hub._get_snapshot_directory(REPOSITORY, FIRST_REVISION) / name).unlink()
    with pytest.raises(moejax.MoejaxError, match=f"lacks {name}, and the Hub is unavailable"):
        moejax.load(REPOSITORY, mesh="data=1")


@pytest.mark.filterwarnings("ignore:using the cached revision")
def test_cache_without_listing_needs_record_of_each_behavior_file(server, model_directory):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    simulate_offline_start(server)
    with pytest.raises(moejax.MoejaxError, match="lacks generation_config.json"):
        read_config(REPOSITORY)

    server.connection.is_down = False
    huggingface_hub.hf_hub_download(REPOSITORY, "generation_config.json")
    simulate_offline_start(server)
    assert set(STOP_TOKENS) <= read_config(REPOSITORY).stop_tokens


@pytest.mark.filterwarnings("ignore:using the cached revision")
def test_interrupted_update_leaves_previous_revision_usable(server, model_directory, tmp_path):
    expected = moejax.load(REPOSITORY, mesh="data=1").checkpoint_metadata.auxiliary_files
    newer_directory = shutil.copytree(model_directory, tmp_path / "newer")
    (newer_directory / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    server.revisions[SECOND_REVISION] = newer_directory
    clear_revision_cache()
    server.connection.unreachable_file = "chat_template.jinja"
    with pytest.raises(moejax.MoejaxError, match="cannot read some/one/chat_template.jinja"):
        moejax.load(REPOSITORY, mesh="data=1")
    simulate_offline_start(server)
    assert moejax.load(REPOSITORY, mesh="data=1").checkpoint_metadata.auxiliary_files == expected


@pytest.mark.filterwarnings("ignore:using the cached revision")
def test_config_and_tokenizer_without_weights_open_offline(server, model_directory):
    (model_directory / "chat_template.jinja").unlink()
    expected_config = read_config(REPOSITORY)
    expected_tokens = load_tokenizer(REPOSITORY).encode("Hello")
    simulate_offline_start(server)
    assert read_config(REPOSITORY) == expected_config
    assert load_tokenizer(REPOSITORY).encode("Hello") == expected_tokens


def test_download_weights_makes_headers_only_checkpoint_readable(server):
    checkpoint = CheckpointReader(REPOSITORY, headers_only=True)
    assert checkpoint.weights["w"].is_remote
    checkpoint.download_weights()
    assert not checkpoint.weights["w"].is_remote
    assert_has_revision(checkpoint, 1)
    assert server.downloaded_files.count("w [1].safetensors") == 1


def test_headers_are_read_by_range(server):
    checkpoint = CheckpointReader(REPOSITORY, headers_only=True)
    server.error_statuses = [503]
    assert checkpoint.tensors["w"].shape == (2,)
    assert server.downloaded_files == ["model.safetensors.index.json"]
    server.supports_ranges = False
    with pytest.raises(moejax.MoejaxError, match="does not support range requests"):
        CheckpointReader(REPOSITORY, headers_only=True).tensors  # noqa: B018
