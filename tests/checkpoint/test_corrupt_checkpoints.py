"""A damaged or unusual copy of a checkpoint either loads correctly or reports the cause."""

import contextlib
import json
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.cli import inspect
from moejax.cli.arguments import build_parser
from moejax.errors import TruncatedFileError
from tests.support.cases import TINY_DIRECTORY, write_case
from tests.support.helpers import assert_trees_equal, edit_json, get_float32_weights
from tests.support.writers import write_gguf, write_safetensors_header

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
LM_HEAD = "model/lm_head/kernel"
HEADER_FILES = [
    "gguf/m.gguf",
    "safetensors/model.safetensors",
    "tensorstore/tensorstore_index.json",
    "tensorstore/moejax.json",
    "tensorstore/moejax_checksums.json",
    "orbax/_METADATA",
]


def assert_load_fails(source, expected_message, error_type=moejax.MoejaxError):
    with pytest.raises(error_type, match=expected_message):
        moejax.load(source, mesh="data=1")


def assert_same_weights(source, expected_source):
    expected = get_float32_weights(moejax.load(expected_source))
    assert_trees_equal(get_float32_weights(moejax.load(source)), expected)


@pytest.fixture(scope="module")
def intact_root(tmp_path_factory):
    """A directory with one model in a subdirectory for each format."""
    root = tmp_path_factory.mktemp("intact")
    (root / "gguf").mkdir()
    write_gguf(write_case("mxfp4", root / "safetensors"), root / "gguf/m.gguf")
    for format in ("tensorstore", "orbax"):
        moejax.save(moejax.load(root / "safetensors", mesh="data=1"), root / format, format=format)
    return root


@pytest.fixture
def copy_checkpoint(intact_root, tmp_path):
    return lambda format: shutil.copytree(intact_root / format, tmp_path / "mon modèle [1] 100%")


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("safetensors", "model.safetensors"),
        ("safetensors", "config.json"),
        ("gguf", "m.gguf"),
        ("tensorstore", f"{LM_HEAD}/0.0"),
        ("tensorstore", f"{LM_HEAD}/.zarray"),
        ("orbax", "manifest.ocdbt"),
    ],
)
def test_load_reports_git_lfs_pointer(copy_checkpoint, format, name):
    directory = copy_checkpoint(format)
    (directory / name).write_text(LFS_POINTER)
    assert_load_fails(directory, f"{name} is a Git LFS pointer")


@pytest.mark.parametrize(
    ("format", "name"), [("safetensors", "model.safetensors"), ("gguf", "m.gguf")]
)
def test_load_reports_partial_download(copy_checkpoint, format, name):
    file = copy_checkpoint(format) / name
    control_file = file.with_name(f"{name}.aria2")
    control_file.touch()
    assert_load_fails(file.parent, "download of .* did not finish")
    control_file.unlink()
    for size in (100_000, 100, 0):
        file.write_bytes(file.read_bytes()[:size])
        assert_load_fails(file.parent, f"{name} is truncated", TruncatedFileError)


def test_load_reports_missing_shard(copy_checkpoint):
    directory = copy_checkpoint("safetensors")
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    save_file(dict(list(tensors.items())[:9]), directory / "model-00001-of-00002.safetensors")
    assert_load_fails(directory, "model-00002-of-00002.safetensors is missing")
    (directory / "model-00002-of-00002.safetensors.part").touch()
    assert_load_fails(directory, "download of .*00002.safetensors did not finish")


@pytest.mark.parametrize("format", ["safetensors", "gguf", "tensorstore", "orbax"])
def test_load_reads_hub_cache_with_symlinks_and_byte_order_marks(
    intact_root, copy_checkpoint, tmp_path, format
):
    cache = tmp_path / "models--some--one"
    for name in ("refs", "blobs", "snapshots"):
        (cache / name).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    snapshot = copy_checkpoint(format).rename(cache / "snapshots/abc")
    for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        if file.suffix == ".json":
            file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        file.symlink_to(file.rename(cache / f"blobs/{number}"))
    (snapshot / "._model.safetensors").touch()  # macOS creates these on a shared disk
    assert_same_weights(cache, intact_root / "safetensors")
    shutil.rmtree(cache / "blobs")
    assert_load_fails(snapshot, "is a symlink to .*, which is missing")


@pytest.mark.parametrize("format", ["gguf", "tensorstore", "orbax"])
def test_load_accepts_spaces_and_accents_in_path(intact_root, copy_checkpoint, format):
    assert_same_weights(copy_checkpoint(format), intact_root / "safetensors")


def test_load_reports_missing_dotfiles(copy_checkpoint):
    directory = copy_checkpoint("tensorstore")
    for file in directory.rglob(".*"):
        file.unlink()
    assert_load_fails(directory, "copied without its dotfiles")


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "/etc/hostname", "a/../../b", "..\\b", 7]
)
def test_load_rejects_indexed_path_outside_directory(tmp_path, name):
    shutil.copy(TINY_DIRECTORY / "hf/config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    assert_load_fails(tmp_path, "outside its directory")


def test_load_rejects_out_of_range_sizes(copy_checkpoint, tmp_path):
    for shape in ([2**31, 2**31], [-4, -4], [1] * 99):
        write_safetensors_header(tmp_path / "w.safetensors", {"w": ("F32", shape)})
        with pytest.raises(moejax.MoejaxError, match="w has the invalid shape"):
            CheckpointReader(tmp_path / "w.safetensors").tensors  # noqa: B018
    one_key_prefix = b"GGUF" + struct.pack("<IQQ", 3, 0, 1)
    for header, expected_message in {
        b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0): f"it lists {2**60} tensors",
        one_key_prefix + struct.pack("<Q", 2**60): "its length exceeds",
        one_key_prefix + struct.pack("<QIIQ", 0, 9, 8, 2**40): "its length exceeds",
    }.items():
        (tmp_path / "m.gguf").write_bytes(header)
        assert_load_fails(tmp_path / "m.gguf", expected_message)
    directory = copy_checkpoint("tensorstore")
    edit_json(directory / LM_HEAD / ".zarray", lambda metadata: metadata.update(chunks=[2**20] * 2))
    assert_load_fails(directory, "has the invalid chunk shape")


def run_inspect(directory):
    """Runs the command without `main`, which would also catch `OSError` and `UnicodeError`."""
    inspect.run_command(build_parser().parse_args(["inspect", str(directory), "--devices", "1"]))


@pytest.mark.parametrize("name", HEADER_FILES)
def test_inspect_reads_each_fuzzed_header_file(copy_checkpoint, name):
    """The control for the next test, which would pass if `inspect` always failed or always ran."""
    format, file_name = name.split("/")
    directory = copy_checkpoint(format)
    run_inspect(directory)
    (directory / file_name).write_bytes(b"\xff" * 64)
    with pytest.raises(moejax.MoejaxError, match=file_name):
        run_inspect(directory)


@given(
    name=st.sampled_from(HEADER_FILES),
    bytes_by_offset=st.dictionaries(
        st.integers(0, 1500), st.sampled_from(b'\0\xff9-"[.'), min_size=1, max_size=2
    ),
)
def test_inspect_raises_only_moejax_error_for_corrupt_header(intact_root, name, bytes_by_offset):
    file = intact_root / name
    original_content = file.read_bytes()
    content = bytearray(original_content)
    for offset, byte in bytes_by_offset.items():
        if offset < len(content):
            content[offset] = byte
    file.write_bytes(content)
    try:
        with contextlib.suppress(moejax.MoejaxError):
            run_inspect(file.parent)
    finally:
        file.write_bytes(original_content)
