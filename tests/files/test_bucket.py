"""`gs://` and `s3://` sources and destinations, against fake servers on loopback."""

import collections
import contextlib
import itertools
import json
import os
import shutil
import socket
import threading
import traceback
import tracemalloc

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moejax
from moejax.checkpoint import sources
from moejax.checkpoint.formats import safetensors
from moejax.checkpoint.reader import CheckpointReader
from moejax.checkpoint.tensor import LazyTensor
from moejax.cli.main import main
from moejax.errors import TruncatedFileError
from moejax.files import bucket, lease
from moejax.files.bucket import BucketPath
from moejax.files.io import read_range
from moejax.loading import restore, shards
from moejax.loading.tokenizer import load_tokenizer
from moejax.parallel.sharding import resolve_mesh_layout
from moejax.saving.save import check_destination
from moejax.tools.random_checkpoint import write_random_checkpoint
from moejax.utils.math import ceil_div
from tests.support import fake_servers
from tests.support.cases import TINY_DIRECTORY
from tests.support.fake_servers import KEY_ID, SECRET, TOKEN
from tests.support.helpers import assert_trees_equal, get_float32_weights, write_byte_tokenizer
from tests.support.small_checkpoints import (
    FORMATS,
    read_value,
    run_after_arrays_are_written,
    save_values,
)
from tests.support.writers import write_gguf

LM_HEAD = "model/lm_head/kernel"
UNIQUE_PREFIXES = (f"run {number}/modèle 100%+三" for number in itertools.count())


def redirect_clients(monkeypatch, endpoint):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in fake_servers.build_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module", params=[fake_servers.FakeS3, fake_servers.FakeCloudStorage])
def running_server(request):
    with request.param().start_background_server() as server:
        yield server


@pytest.fixture(autouse=True)
def server(running_server, monkeypatch):
    """The fake server, reset. Every test uses it, so that none can reach a default address."""
    redirect_clients(monkeypatch, running_server.endpoint)
    retry_policy = {"max_retries": 2, "initial_delay": "1ms", "max_delay": "2ms"}
    monkeypatch.setattr(bucket, "RETRY_POLICY", retry_policy)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
    running_server.served_ranges = []
    running_server.request_hook = lambda key: None
    return running_server


@pytest.fixture
def upload_directory(server):
    return lambda directory: server.upload_directory(directory, next(UNIQUE_PREFIXES))


@pytest.fixture
def directory(server):
    """An empty directory in the bucket."""
    return BucketPath.from_url(server.get_url(next(UNIQUE_PREFIXES)))


@pytest.fixture
def zarr_directory(tmp_path):
    write_random_checkpoint(tmp_path / "zarr", moejax.GptOssConfig.tiny(num_hidden_layers=1))
    return tmp_path / "zarr"


def count_downloads(server, file):
    """Returns how often each byte of the object that was uploaded from `file` has been served."""
    counts = np.zeros(file.stat().st_size, int)
    for key, start, stop in server.served_ranges:
        if key.endswith(f"/{file.name}"):
            counts[start:stop] += 1
    return counts


def read_header_size(file):
    return 8 + int.from_bytes(file.read_bytes()[:8], "little")


def load_weights(source, **options):
    return get_float32_weights(moejax.load(source, **options))


def assert_load_fails(source, expected_message):
    """Checks the error message, and that the traceback contains no credentials."""
    with pytest.raises(moejax.MoejaxError, match=expected_message) as error:
        moejax.load(source, mesh="data=1")
    formatted_traceback = "".join(traceback.format_exception(error.value))
    for credential in (KEY_ID, SECRET, TOKEN):
        assert credential not in formatted_traceback


def test_tensorstore_matches_local_logits_and_fetches_each_object_once(
    server, upload_directory, tiny_model
):
    url = upload_directory(TINY_DIRECTORY / "tensorstore") + "/"
    model = moejax.load(url, mesh="data=1", dtype="float32")
    assert_trees_equal(np.asarray(model([[1, 2, 3]])), np.asarray(tiny_model([[1, 2, 3]])))
    request_counts = collections.Counter(served.key for served in server.served_ranges)
    assert set(request_counts.values()) == {1}


@pytest.mark.slow
def test_tensorstore_opens_arrays_concurrently_and_once(
    server, upload_directory, zarr_directory, monkeypatch
):
    url = upload_directory(zarr_directory)
    opened_keys = []
    barrier = threading.Barrier(8, timeout=30)

    def block_first_eight_opens(key):
        if key.endswith(".zarray"):
            opened_keys.append(key)
            if opened_keys.index(key) < 8:
                barrier.wait()

    server.request_hook = block_first_eight_opens
    monkeypatch.setattr(shards, "_SLAB_BYTES", 4096)
    weights = load_weights(url, mesh="expert=2,tensor=2", quantize="mxfp4")
    assert not barrier.broken
    assert len(opened_keys) == len(list(zarr_directory.rglob(".zarray")))
    assert_trees_equal(weights, load_weights(zarr_directory, mesh="data=1"))


@pytest.mark.filterwarnings("ignore:.*quantization changed them")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("odd", {"mesh": "data=1"}),
        ("mxfp4", {"mesh": "expert=2,tensor=2"}),
        ("granite", {"mesh": "tensor=2", "dtype": "float32"}),
        ("square", {"mesh": "expert=2", "quantize": "mxfp4"}),
    ],
    ids=["interleaved", "mxfp4", "concatenated", "quantizing"],
)
def test_safetensors_matches_local_weights_and_fetches_each_byte_once(
    server, upload_directory, make_checkpoint, monkeypatch, case, options
):
    monkeypatch.setattr(shards, "_SLAB_BYTES", 16 << 10)
    monkeypatch.setattr(sources, "MAX_REQUEST_BYTES", 20_001)
    source = make_checkpoint(case)
    weights = load_weights(upload_directory(source), **options)
    assert_trees_equal(weights, load_weights(source, **options))
    assert (count_downloads(server, source / "model.safetensors")[:-1] == 1).all()


@pytest.mark.parametrize("has_index", [True, False])
def test_safetensors_loads_all_shards_from_url_of_one(upload_directory, make_checkpoint, has_index):
    source = make_checkpoint("granite")
    expected = load_weights(source)
    tensors = load_file(source / "model.safetensors")
    (source / "original").mkdir()
    (source / "model.safetensors").rename(source / "original/model.safetensors")
    weight_map = {}
    for shard_index in range(3):
        shard = dict(list(tensors.items())[shard_index::3])
        save_file(shard, source / f"part {shard_index}.safetensors")
        weight_map |= dict.fromkeys(shard, f"part {shard_index}.safetensors")
    if has_index:
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_trees_equal(load_weights(upload_directory(source) + "/part 1.safetensors"), expected)


def test_gguf_matches_local_weights(upload_directory, make_checkpoint, tmp_path):
    source = make_checkpoint("mxfp4")
    write_gguf(source, tmp_path / "m.gguf")
    assert_trees_equal(load_weights(upload_directory(tmp_path) + "/m.gguf"), load_weights(source))


def test_index_fetches_no_weights(server, upload_directory, zarr_directory):
    def read_signatures(source):
        tensors = CheckpointReader(source).tensors
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    for source in (zarr_directory, TINY_DIRECTORY / "hf"):
        assert read_signatures(upload_directory(source)) == read_signatures(source)
    served_names = {served.key.rpartition("/")[2] for served in server.served_ranges}
    assert served_names == {"tensorstore_index.json", "model.safetensors"}
    file = TINY_DIRECTORY / "hf/model.safetensors"
    assert count_downloads(server, file).sum() == read_header_size(file)


@pytest.mark.parametrize("case", ["square", "mxfp4"])
def test_process_fetches_only_its_local_experts(
    server, upload_directory, make_checkpoint, monkeypatch, case
):
    source = make_checkpoint(case)
    initialize_buffers = shards.ShardBuffers.__init__

    def initialize_first_shard_only(self, target):
        initialize_buffers(self, target)
        self.indices = [index for index in self.indices if not index[0].start]

    monkeypatch.setattr(shards.ShardBuffers, "__init__", initialize_first_shard_only)
    moejax.load(upload_directory(source), mesh="expert=4")
    file = source / "model.safetensors"
    data_counts = count_downloads(server, file)[read_header_size(file) : -1]
    header = json.loads(file.read_bytes()[8 : read_header_size(file)])
    expert_names = [name for name in header if "experts" in name]
    assert len(expert_names) >= 8
    for name in expert_names:
        counts = data_counts[slice(*header[name]["data_offsets"])]
        shard_bytes = ceil_div(len(counts), 4)
        assert counts[:shard_bytes].all()
        assert counts.sum() == shard_bytes


def test_range_reads_skip_long_gaps_and_coalesce_short_ones(server, upload_directory, monkeypatch):
    name = "model.layers.0.mlp.experts.down_proj"
    index = np.s_[1:4, 8:10, 16:48]
    tensor = CheckpointReader(upload_directory(TINY_DIRECTORY / "hf")).tensors[name]
    expected = load_file(TINY_DIRECTORY / "hf/model.safetensors")[name][index]
    sizes_by_max_gap = {0: [64] * 6, 64: [192] * 3, 1 << 20: [2 * 48 * 128 + 192]}
    for max_gap_bytes, expected_sizes in sizes_by_max_gap.items():
        monkeypatch.setattr(sources, "MAX_GAP_BYTES", max_gap_bytes)
        server.served_ranges = []
        output = np.zeros_like(expected)
        tensor.fill_buffer(index, output)
        assert_trees_equal(output, expected)
        assert [served.stop - served.start for served in server.served_ranges] == expected_sizes


def test_read_range_past_end_of_object_requires_allow_partial(directory):
    path = directory / "object"
    path.write_bytes(b"abcd")
    assert read_range(path, 1, 9, allow_partial=True) == b"bcd"
    with pytest.raises(TruncatedFileError):
        read_range(path, 1, 9)


def test_remote_read_stays_within_staging_estimate(server, monkeypatch):
    stored = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    content = stored.tobytes()
    # No request is sent, because tracemalloc would count the fake server's copies.
    monkeypatch.setattr(
        BucketPath, "read_ranges", lambda _, byte_ranges: [content[part] for part in byte_ranges]
    )
    monkeypatch.setattr(shards, "_SLAB_BYTES", 512 << 10)
    path = BucketPath.from_url(server.get_url("array"))
    source = sources.ByteRangeArray.from_contiguous(path, 0, stored.shape, stored.dtype)
    tensor = LazyTensor("array", stored.shape, stored.dtype, lambda: source, is_remote=True)
    layout = resolve_mesh_layout("tensor=2", moejax.GptOssConfig.tiny().axis_sizes)
    sharding = layout.get_sharding(None, "intermediate")
    peak_bytes = []
    for _ in range(3):  # tracemalloc counts every thread's allocations, so take the minimum
        variable = nnx.Param(jax.ShapeDtypeStruct(stored.shape, "f4", sharding=sharding))
        estimated_bytes = restore._estimate_staging_bytes([restore._ParamRead(variable, tensor)])
        tracemalloc.start()
        restore.restore_param(variable, tensor)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_trees_equal(np.asarray(variable[...]), stored)
    allowed_bytes = estimated_bytes + (64 << 10)
    assert min(peak_bytes) - stored.nbytes < allowed_bytes
    assert allowed_bytes < stored.nbytes / 2


@pytest.mark.slow
def test_engine_and_command_read_tokenizer_from_bucket(server, upload_directory, tmp_path, capsys):
    source = write_byte_tokenizer(shutil.copytree(TINY_DIRECTORY / "hf", tmp_path / "hf"), ["<s>"])
    (source / "chat_template.jinja").write_bytes(b"<s>\r\n{{ messages[0].content }}")
    root_url = server.upload_directory(source, "")
    messages = [{"role": "user", "content": "Hi"}]
    local_engine = moejax.Engine.load(source, mesh="data=1")
    expected = local_engine.chat(messages, max_tokens=3)
    assert moejax.Engine.load(root_url, mesh="data=1").chat(messages, max_tokens=3) == expected
    tokenizer = load_tokenizer(root_url.rstrip("/"))
    assert tokenizer.encode(messages) == local_engine.tokenizer.encode(messages)

    (source / "tokenizer.json").rename(source / "other.json")
    url = upload_directory(source)
    options = ["--tokenizer", f"{url}/other.json", "--mesh", "data=1", "--max-tokens", "3"]
    assert main(["generate", url, "Hi", "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens


def test_load_reports_missing_object(server, upload_directory, zarr_directory):
    assert_load_fails(f"{server.scheme}://absent/model", "there is no bucket 'absent'|NoSuchBucket")
    url = upload_directory(zarr_directory)
    assert_load_fails(f"{url}/deeper", "config.json is missing from .*三/deeper")
    assert_load_fails(f"{url}/other.json", "other.json is missing from")
    for name, expected_message in {
        f"{LM_HEAD}/0.0": f"a chunk of {LM_HEAD} is missing",
        f"{LM_HEAD}/.zarray": f"{LM_HEAD}/.zarray is missing",
        "tensorstore_index.json": "has no tensorstore_index.json, and no safetensors",
    }.items():
        (zarr_directory / name).unlink()
        assert_load_fails(upload_directory(zarr_directory), expected_message)


def test_load_reports_truncated_object(upload_directory, make_checkpoint, zarr_directory):
    file = make_checkpoint("granite") / "model.safetensors"
    for stop in (-1, 100, 3, 0):
        file.write_bytes(file.read_bytes()[:stop])
        assert_load_fails(upload_directory(file.parent), "model.safetensors is truncated")
    chunk_file = zarr_directory / LM_HEAD / "0.0"
    chunk_file.write_bytes(chunk_file.read_bytes()[:-1])
    assert_load_fails(upload_directory(zarr_directory), f"a chunk of {LM_HEAD} is truncated")


@pytest.mark.parametrize(("status", "cause"), [(403, "was denied"), (503, "cannot be reached")])
def test_load_reports_http_error_at_any_stage(
    server, upload_directory, zarr_directory, status, cause
):
    url = upload_directory(zarr_directory)
    for suffix in ("config.json", f"{LM_HEAD}/.zarray", f"{LM_HEAD}/0.0"):
        server.request_hook = lambda key, suffix=suffix: status if key.endswith(suffix) else None
        assert_load_fails(url, f"cannot (read|open) .*{cause}")


def test_read_retries_transient_error(server, upload_directory):
    url = upload_directory(TINY_DIRECTORY / "hf")
    error_statuses = [503, 503]
    server.request_hook = lambda key: error_statuses.pop() if error_statuses else None
    assert "lm_head.weight" in CheckpointReader(url).tensors
    assert not error_statuses


def test_load_reports_closed_or_unresponsive_endpoint(server, monkeypatch):
    url = server.get_url("model")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        redirect_clients(monkeypatch, f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert_load_fails(url, "the storage cannot be reached")
        listener.listen()
        monkeypatch.setattr(bucket, "REQUEST_TIMEOUT_SECONDS", 0.2)
        assert_load_fails(url, "the storage did not respond in 0.2 seconds")


def test_load_rejects_invalid_url(server):
    assert_load_fails(f"{server.endpoint}/model?token={TOKEN}", "unknown URL scheme http://")
    for location in ("", f"{KEY_ID}:{SECRET}@models/model"):
        assert_load_fails(f"{server.scheme}://{location}", "must be followed by a bucket name")


@pytest.mark.parametrize("format", FORMATS)
def test_bucket_save_round_trips_and_requires_overwrite(directory, format, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_SHARD_BYTES", 20_000)
    config = moejax.GptOssConfig.tiny(
        num_hidden_layers=1, num_local_experts=2, vocab_size=32, hidden_size=32
    )
    model = moejax.random_model(config, seed=0, mesh="data=1", quantize="mxfp4")
    moejax.save(model, str(directory), format=format)
    assert_trees_equal(load_weights(str(directory)), get_float32_weights(model))
    with pytest.raises(moejax.MoejaxError, match=r"pass overwrite=True \(--overwrite\)"):
        moejax.save(model, str(directory), format=format)


def test_check_destination_ignores_directory_marker_but_not_other_objects(directory):
    (directory / "").write_bytes(b"")  # as a cloud console creates for an empty directory
    check_destination(str(directory), "orbax", overwrite=False)
    (directory / ".moejax-unfinished").write_bytes(b"replacing")
    (directory / "notes.txt").write_bytes(b"")
    with pytest.raises(moejax.MoejaxError, match="would delete .*: notes.txt"):
        check_destination(str(directory), "orbax", overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_bucket_save_accepts_unusual_key(directory, format):
    url = str(directory / "a\\b %41#?[*]/./a.__lock//a./model.safetensors")
    save_values(url, 1, format)
    save_values(url, 2, format, overwrite=True)
    assert read_value(url) == 2
    assert all(key.startswith("a\\b %41") for key in directory.list_keys())


@pytest.mark.parametrize("name", ["a\udcff", "a\nb", "a\x01", "x" * 1100], ids=range(4))
def test_bucket_save_rejects_invalid_key_before_writing(server, directory, name):
    expected_writes = server.write_count
    with pytest.raises(moejax.MoejaxError, match="UTF-8|control characters|object name"):
        save_values(f"{directory}/{name}", 1)
    assert server.write_count == expected_writes


def test_check_destination_rejects_read_only_bucket(server, directory):
    write_count = server.write_count
    server.request_hook = lambda _: 403 if server.write_count > write_count else None
    with pytest.raises(moejax.MoejaxError, match="cannot write .*access was denied"):
        check_destination(str(directory), "orbax", overwrite=False)


@pytest.mark.parametrize("marker", [None, b"writing"])
def test_bucket_save_rejects_unowned_object(directory, marker):
    save_values(str(directory), 1)
    if marker:
        (directory / ".moejax-unfinished").write_bytes(marker)
    (directory / "model/notes.txt").write_bytes(b"user data")
    expected_keys = sorted(directory.list_keys())
    with pytest.raises(moejax.MoejaxError, match="would delete .*: model/notes.txt"):
        save_values(str(directory), 2, overwrite=True)
    assert sorted(directory.list_keys()) == expected_keys


def test_bucket_save_with_missing_chunk_replaces_nothing(directory, monkeypatch):
    save_values(str(directory), 1, "safetensors")
    expected_keys = sorted(directory.list_keys())
    run_after_arrays_are_written(monkeypatch, lambda path: (path / "model/w/3.0").unlink())
    with pytest.raises(moejax.MoejaxError, match="failed verification.*model/w/3.0 is missing"):
        save_values(str(directory), 2, overwrite=True)
    assert read_value(str(directory)) == 1
    assert sorted(directory.list_keys()) == expected_keys


@pytest.mark.slow
def test_resumed_bucket_overwrite_deletes_only_replaced_objects(server, directory):
    save_values(str(directory), 1)
    failing_key = (directory / "model.safetensors").key
    server.request_hook = lambda key: 403 if key == failing_key else None
    with pytest.raises(moejax.MoejaxError, match="cannot write"):
        save_values(str(directory), 2, "safetensors", overwrite=True)
    server.request_hook = lambda _: None
    assert read_value(str(directory)) == 2
    user_object = directory / "model/other/0"
    user_object.write_bytes(b"user data")
    with pytest.raises(moejax.MoejaxError, match="would delete .*: model/other/0"):
        save_values(str(directory), 3, "safetensors", overwrite=True)
    user_object.unlink()
    save_values(str(directory), 3, "safetensors", overwrite=True)
    assert read_value(str(directory)) == 3
    assert len(directory.list_keys()) == 4


def test_bucket_overwrite_keeps_objects_if_committed_copy_is_missing(directory):
    save_values(str(directory), 1, "safetensors")
    (directory / ".moejax-unfinished").write_bytes(b"replacing")
    with pytest.raises(moejax.MoejaxError, match="moejax-next is empty"):
        save_values(str(directory), 2, overwrite=True)
    assert (directory / "model.safetensors").exists()


def test_second_bucket_save_is_rejected_while_lease_is_renewed(directory, monkeypatch):
    def assert_concurrent_save_rejected(_):
        with pytest.raises(moejax.MoejaxError, match="another process is writing"):
            save_values(str(directory), 2, "safetensors", overwrite=True)

    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30.0)
    run_after_arrays_are_written(monkeypatch, assert_concurrent_save_rejected)
    save_values(str(directory), 1, "safetensors")
    assert read_value(str(directory)) == 1
    assert len(directory.list_keys()) == 4


def test_bucket_save_does_not_commit_after_losing_lease(directory, monkeypatch):
    save_values(str(directory), 1, "safetensors")
    lock = directory / ".moejax-lock"
    run_after_arrays_are_written(monkeypatch, lambda _: lock.write_bytes(b"another holder"))
    with pytest.raises(moejax.MoejaxError, match="another process is writing"):
        save_values(str(directory), 2, "safetensors", overwrite=True)
    assert read_value(str(directory)) == 1
    assert lock.read_bytes() == b"another holder"


def test_conditional_write_is_ignored_after_object_changes(directory):
    path = directory / "object"
    _, generation = path.read_with_generation()
    path.write_if_generation_matches(b"first", generation)
    path.write_if_generation_matches(b"second", generation)
    assert path.read_bytes() == b"first"


@pytest.mark.slow
@pytest.mark.parametrize("is_replacing", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_bucket_save_interrupted_at_any_write_leaves_at_most_one_checkpoint(
    server, tmp_path, is_replacing
):
    save_values(tmp_path / "old", 1, "safetensors")
    values = []
    for write_count in itertools.count():
        url = server.upload_directory(
            tmp_path / ("old" if is_replacing else "empty"), next(UNIQUE_PREFIXES)
        )
        last_write = server.write_count + write_count
        server.request_hook = lambda _, limit=last_write: (
            403 if server.write_count > limit else None
        )
        with contextlib.suppress(moejax.MoejaxError):
            save_values(url, 2, "safetensors", overwrite=True)
            break
        server.request_hook = lambda _: None
        try:
            values.append(read_value(url))
        except moejax.MoejaxError:
            values.append(None)
        save_values(url, 3, "safetensors", overwrite=is_replacing)
        assert len(BucketPath.from_url(url).list_keys()) == 4
    assert len(values) > 4
    assert set(values) == ({1, 2} if is_replacing else {None})
