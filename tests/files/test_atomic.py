"""A save is verified before it is committed, and deletes only the checkpoint that it replaces."""

import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

import moejax
from moejax.checkpoint.formats import safetensors
from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.formats.orbax import OrbaxWriter
from moejax.checkpoint.formats.tensorstore import TensorStoreWriter
from moejax.checkpoint.tensor import LazyTensor
from moejax.cli.main import main
from moejax.saving import adapter, verification
from moejax.saving.save import check_destination
from moejax.tools.random_checkpoint import write_random_checkpoint
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY
from tests.support.helpers import ROOT, edit_json, run_python
from tests.support.small_checkpoints import (
    FORMATS,
    read_tree,
    read_value,
    run_after_arrays_are_written,
    save_values,
)


def write_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")


def assert_overwrite_is_rejected(destination, expected_message):
    expected_tree = read_tree(destination.parent)
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        save_values(destination, 2, overwrite=True)
    assert read_tree(destination.parent) == expected_tree


@pytest.fixture(scope="module")
def lora_model():
    model = moejax.load(TINY_DIRECTORY / "hf", mesh="data=1")
    moejax.add_lora(model, "q_proj", rank=2)
    return model


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("tensorstore", "model/notes.txt"),
        ("tensorstore", "model/.hidden"),
        ("tensorstore", "model/w/0.0.bak"),
        ("tensorstore", "model/w/8.0"),
        ("tensorstore", "model/b/7"),
        ("tensorstore", "model/unlisted/.zarray"),
        ("tensorstore", "model.safetensors"),
        ("tensorstore", "_METADATA"),
        ("tensorstore", "tokenizer.json/notes.txt"),
        ("orbax", "d/notes.txt"),
        ("orbax", "ocdbt.backup/manifest.ocdbt"),
        ("orbax", "model.gguf"),
        ("safetensors", "model-00001-of-00002.safetensors"),
        ("safetensors", "other.safetensors"),
        ("safetensors", "model/w/0.0"),
        ("safetensors", "manifest.ocdbt"),
    ],
)
def test_overwrite_rejects_file_that_checkpoint_does_not_own(tmp_path, format, name):
    save_values(tmp_path / "out", 1, format)
    write_file(tmp_path / "out" / name)
    assert_overwrite_is_rejected(tmp_path / "out", f"would delete .*: {name}\\. ")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("subdirectory", ["model", "d"])
def test_convert_keeps_source_nested_in_destination(tmp_path, capsys, format, subdirectory):
    destination = tmp_path / "out"
    save_values(destination, 1, "safetensors")
    save_values(destination / subdirectory, 2, format)
    assert main(["convert", str(destination / subdirectory), str(destination), "--overwrite"]) == 1
    assert "would delete" in capsys.readouterr().err
    assert read_value(destination) == 1
    assert read_value(destination / subdirectory) == 2


def test_overwrite_rejects_second_sharded_model(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_SHARD_BYTES", 100)
    destination = tmp_path / "out"
    save_values(destination, 1, "safetensors")
    write_file(destination / "model-00001-of-00009.safetensors")
    assert_overwrite_is_rejected(destination, ": model-00001-of-00009.safetensors\\. ")
    (destination / "model-00001-of-00009.safetensors").rename(destination / "model.safetensors")
    assert_overwrite_is_rejected(destination, "model-00001-of-00002.safetensors")


def test_overwrite_replaces_shards_with_any_indexed_name(tmp_path):
    destination = tmp_path / "out"
    destination.mkdir()
    save_file({"w": np.ones(1)}, destination / "part one.safetensors")
    index = {"weight_map": {"w": "part one.safetensors"}}
    (destination / "model.safetensors.index.json").write_text(json.dumps(index))
    save_values(destination, 2, overwrite=True)
    assert read_value(destination) == 2


@pytest.mark.parametrize(
    "source",
    [TINY_DIRECTORY / "hf", TINY_DIRECTORY / "tensorstore", TINY_DIRECTORY / "tensorstore-newest"]
    + [DATA_DIRECTORY / "version-1" / format for format in FORMATS],
)
def test_overwrite_replaces_checkpoints_from_other_writers(tmp_path, source):
    destination = shutil.copytree(source, tmp_path / "out")
    for directory, _, _ in destination.walk():
        (directory / ".DS_Store").touch()
    save_values(destination, 2, overwrite=True)
    assert read_value(destination) == 2
    assert os.listdir(tmp_path) == ["out"]


def test_overwrite_rejects_optimizer_state_and_unreadable_index(tmp_path):
    destination = tmp_path / "out"
    save_values(destination, 1)
    shutil.copytree(destination / "model/b", destination / "tx/b")
    state = [{"path": "tx/b", "shape": [8], "dtype": "float32"}]
    index_path = destination / "tensorstore_index.json"
    edit_json(index_path, lambda index: index["prefixes"].update(tx=state))
    assert_overwrite_is_rejected(destination, "would delete .*tx/b/0")
    index_path.write_text("{")
    assert_overwrite_is_rejected(destination, "cannot overwrite .*index.json is not valid JSON")


def test_overwrite_replaces_tree_written_by_orbax_unless_it_has_optimizer_state(tmp_path):
    tree = {"params": {"w": jnp.ones(2)}}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", tree)
        checkpointer.save(tmp_path / "state", tree | {"opt_state": {"mu": tree["params"]}})
    save_values(tmp_path / "weights", 2, overwrite=True)
    assert read_value(tmp_path / "weights") == 2
    assert_overwrite_is_rejected(tmp_path / "state", "optimizer state under 'opt_state'")


def test_overwrite_never_follows_symlinks(tmp_path):
    destination = tmp_path / "out"
    save_values(destination, 1)
    target = (destination / "model").rename(tmp_path / "arrays")
    (destination / "model").symlink_to(target)
    write_file(target / "notes.txt")
    expected_tree = read_tree(target)
    for link_target in (target, target / "notes.txt", tmp_path / "missing"):
        (destination / "link").symlink_to(link_target)
        assert_overwrite_is_rejected(destination, "would delete .*: link")
        (destination / "link").unlink()
    save_values(destination, 2, overwrite=True)
    assert read_value(destination) == 2
    assert read_tree(target) == expected_tree


def test_overwrite_rejects_file_created_during_save(tmp_path, monkeypatch):
    destination = tmp_path / "out"
    save_values(destination, 1)
    run_after_arrays_are_written(monkeypatch, lambda _: write_file(destination / "model/notes.txt"))
    with pytest.raises(moejax.MoejaxError, match="would delete .*model/notes.txt"):
        save_values(destination, 2, overwrite=True)
    assert read_value(destination) == 1
    assert (destination / "model/notes.txt").exists()


def test_save_adapter_rejects_directory_with_adapter_file_name(lora_model, tmp_path):
    path = tmp_path / "out/adapter_config.json/notes.txt"
    write_file(path)
    with pytest.raises(moejax.MoejaxError, match="would delete .*adapter_config.json/notes.txt"):
        moejax.save_adapter(lora_model, tmp_path / "out", overwrite=True)
    assert path.exists()


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 1)


def change_shape(directory):
    index_path = directory / "tensorstore_index.json"
    edit_json(index_path, lambda index: index["prefixes"]["model"][0].update(shape=[9]))


def change_dtype(directory):
    edit_json(directory / "model/b/.zarray", lambda metadata: metadata.update(dtype="<i4"))


def drop_tensor(directory):
    edit_json(directory / "_METADATA", lambda tree: tree["tree_metadata"].pop("('b',)"))


@pytest.mark.parametrize(
    ("format", "corrupt_save", "expected_message"),
    [
        ("tensorstore", lambda path: (path / "model/w/7.0").unlink(), "model/w/7.0 is missing"),
        ("tensorstore", lambda path: (path / "model/scalar/0").unlink(), "scalar/0 is missing"),
        ("tensorstore", lambda path: shutil.rmtree(path / "model"), ".zarray is missing"),
        ("tensorstore", change_shape, r"model/b is stored as float32\[9\], expected float32\[8\]"),
        ("tensorstore", change_dtype, r"model/b is stored as int32\[8\]"),
        ("orbax", drop_tensor, "b is stored as no tensor"),
        ("orbax", lambda path: (path / "manifest.ocdbt").unlink(), "manifest.ocdbt is missing"),
        ("safetensors", lambda path: truncate_file(path / "model.safetensors"), "is truncated"),
        ("safetensors", lambda path: (path / "model.safetensors").unlink(), "no tensor"),
    ],
)
def test_damaged_save_replaces_nothing(
    tmp_path, monkeypatch, format, corrupt_save, expected_message
):
    save_values(tmp_path / "out", 1)
    run_after_arrays_are_written(monkeypatch, corrupt_save)
    with pytest.raises(moejax.MoejaxError, match=f"failed verification.*{expected_message}"):
        save_values(tmp_path / "out", 2, format, overwrite=True)
    assert read_value(tmp_path / "out") == 1
    assert os.listdir(tmp_path) == ["out"]


def test_verification_finds_missing_orbax_chunk_and_data_file(tmp_path):
    values = np.random.default_rng(0).random((2, 512), "f4")  # too large for OCDBT to store inline
    arrays = {"w": ArraySpec(values.shape, values.dtype, (1, 512))}
    writer = OrbaxWriter(tmp_path, arrays)
    writer.write_chunk("w", np.s_[:1, :], values[:1])
    writer.finish()
    with pytest.raises(moejax.MoejaxError, match="w/c/1/0 is missing"):
        verification.verify_checkpoint(tmp_path, "orbax", arrays, {})
    data_file = max((tmp_path / "d").iterdir(), key=lambda path: path.stat().st_size)
    writer.write_chunk("w", np.s_[1:, :], values[1:])
    verification.verify_checkpoint(tmp_path, "orbax", arrays, {})
    data_file.unlink()
    with pytest.raises(moejax.MoejaxError, match="w/c/0/0 is missing"):
        verification.verify_checkpoint(tmp_path, "orbax", arrays, {})


def test_damaged_adapter_replaces_nothing(lora_model, tmp_path, monkeypatch):
    moejax.save_adapter(lora_model, tmp_path / "out")
    expected_tree = read_tree(tmp_path)
    monkeypatch.setattr("pathlib.Path.write_bytes", lambda path, _: path.touch())
    with pytest.raises(moejax.MoejaxError, match="failed verification.*adapter_model.safetensors"):
        moejax.save_adapter(lora_model, tmp_path / "out", overwrite=True)
    assert read_tree(tmp_path) == expected_tree


def test_random_checkpoint_without_chunks_is_not_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorStoreWriter, "write_chunk", lambda *_: None)
    with pytest.raises(moejax.MoejaxError, match="failed verification.*is missing"):
        write_random_checkpoint(tmp_path / "out", moejax.GptOssConfig.tiny(num_hidden_layers=1))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "mode",
    ["exchange", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("renames", "no-locks"))],
)
def test_kill_at_any_operation_keeps_one_copy_and_next_save_clears_the_rest(tmp_path, mode):
    stdout = run_python(ROOT / "tests/support/kill_worker.py", tmp_path, mode).stdout
    versions, recovery_versions = json.loads(stdout)
    assert versions == sorted(versions, reverse=True)
    assert set(versions) == {"old", "new"}
    assert set(recovery_versions) == (set() if mode == "exchange" else {"old", "newer"})


def test_only_copy_is_kept_until_later_save_commits(tmp_path, monkeypatch):
    only_copy = tmp_path / ".out.partial-abcd_123/old"
    save_values(only_copy, 1)
    (only_copy.parent / "new").mkdir()
    write_file(tmp_path / "out/notes.txt")
    with pytest.raises(moejax.MoejaxError, match="contains no checkpoint"):
        save_values(tmp_path / "out", 2, overwrite=True)
    assert read_value(only_copy) == 1

    (tmp_path / "out/notes.txt").unlink()
    run_after_arrays_are_written(monkeypatch, lambda path: shutil.rmtree(path / "model"))
    with pytest.raises(moejax.MoejaxError, match="failed verification"):
        save_values(tmp_path / "out", 2, overwrite=True)
    assert read_value(tmp_path / "out") == 1
    assert os.listdir(tmp_path) == ["out"]


def test_cleanup_keeps_directories_with_similar_names(tmp_path):
    write_file(tmp_path / ".out.partial-01234567/notes.txt")
    write_file(tmp_path / ".out.partial-x.partial-01234567/new/notes.txt")
    expected_tree = read_tree(tmp_path)
    save_values(tmp_path / "out", 1)
    assert expected_tree.items() <= read_tree(tmp_path).items()


@pytest.mark.parametrize("name", ["file/out", "file/a/b", "a/" + "x" * 256, "loop", "/proc/x/out"])
def test_check_destination_rejects_unwritable_path(tmp_path, name):
    if name.startswith("/proc") and not os.path.isdir("/proc"):
        pytest.skip("needs a directory in which even root cannot create files")
    write_file(tmp_path / "file")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(moejax.MoejaxError, match="cannot write|must be a directory"):
        check_destination(tmp_path / name, "orbax", overwrite=True)
    with pytest.raises(moejax.MoejaxError, match="cannot write|must be a directory"):
        adapter.check_destination(tmp_path / name, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["file", "loop"]


def test_check_destination_leaves_no_files(tmp_path):
    check_destination(tmp_path / "a/b/out", "orbax", overwrite=False)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("convert SOURCE file/out", "cannot write"),
        ("quantize SOURCE file/out --plan mxfp4", "cannot write"),
        ("finetune SOURCE data.jsonl file/out --checkpoints run", "cannot write"),
        ("finetune SOURCE data.jsonl file/out --checkpoints run --full", "cannot write"),
        ("finetune SOURCE data.jsonl out --checkpoints file/run", "cannot write"),
        ("finetune SOURCE data.jsonl run/10 --checkpoints run", "uses numbered directories"),
    ],
)
def test_commands_reject_destination_before_reading_weights(
    tokenizer_checkpoint_directory, tmp_path, monkeypatch, capsys, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LazyTensor, "fill_buffer", lambda *_: pytest.fail("read"))
    write_file(tmp_path / "file")
    (tmp_path / "data.jsonl").write_text('{"text": "some text"}\n')
    assert (
        main(
            [
                word.replace("SOURCE", str(tokenizer_checkpoint_directory))
                for word in arguments.split()
            ]
        )
        == 1
    )
    assert expected_message in capsys.readouterr().err


def test_in_place_conversion_keeps_tensors_outside_the_model(tiny_model, tmp_path, capsys):
    directory = tmp_path / "run"
    moejax.save(tiny_model, tmp_path / "model", format="orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        tree = {"params": checkpointer.restore(tmp_path / "model"), "value_head": jnp.ones(3)}
        checkpointer.save(directory, tree)
    shutil.copy(tmp_path / "model/config.json", directory)
    expected_tree = read_tree(directory)
    assert main(["convert", str(directory), str(directory), "--overwrite"]) == 1
    assert "would delete 1 extra tensor (value_head)" in capsys.readouterr().err
    assert read_tree(directory) == expected_tree
    assert main(["convert", str(directory), str(tmp_path / "copy")]) == 0
