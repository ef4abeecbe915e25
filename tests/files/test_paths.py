"""Every legal path works as a source and as a destination."""

import json
import os
from pathlib import Path

import pytest

import moejax
from moejax.cli.main import main
from moejax.tools.random_checkpoint import write_random_checkpoint
from tests.support.cases import TINY_DIRECTORY
from tests.support.helpers import add_random_lora, assert_trees_equal, get_float32_weights
from tests.support.small_checkpoints import FILE_NAMES, FORMATS, read_value, save_values

UNUSUAL_NAME = "a\\b \udcff\n%41#?[*].__lock"


@pytest.fixture(autouse=True)
def require_non_utf8_names(tmp_path):
    try:
        (tmp_path / "\udcff").mkdir()
    except OSError:
        pytest.skip("the file system accepts only UTF-8 names")
    (tmp_path / "\udcff").rmdir()


@pytest.mark.parametrize("format", FORMATS)
def test_save_overwrite_and_read_accept_any_name(tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in FILE_NAMES:
        destination = f"{name}/{name}"
        save_values(destination, 1, format)
        save_values(destination, 2, format, overwrite=True)
        assert read_value(destination) == 2
        assert os.listdir(name) == [name]
    assert sorted(os.listdir()) == sorted(FILE_NAMES)


@pytest.mark.parametrize("format", FORMATS)
def test_backslash_is_not_read_as_separator(tmp_path, format):
    save_values(tmp_path / "a/b", 1, format)
    save_values(tmp_path / "a\\b", 2, format)
    assert read_value(tmp_path / "a/b") == 1
    assert read_value(tmp_path / "a\\b") == 2


@pytest.mark.parametrize("format", FORMATS)
def test_symlinks_and_parent_references_are_resolved(tmp_path, format):
    target = tmp_path / UNUSUAL_NAME / "inner"
    (tmp_path / "link").symlink_to(target)
    save_values(tmp_path / "link", 1, format)
    save_values(tmp_path / "link", 2, format, overwrite=True)
    save_values(tmp_path / "link/../sibling", 3, format)
    assert (tmp_path / "link").is_symlink()
    assert read_value(target) == 2
    assert read_value(tmp_path / "link/../sibling") == 3
    assert read_value(target.parent / "sibling") == 3


@pytest.mark.parametrize("path", ["a\0b", "a\ud800b"])
def test_invalid_path_raises_moejax_error(path):
    with pytest.raises(moejax.MoejaxError, match="is not a valid path"):
        save_values(path, 1)
    with pytest.raises(moejax.MoejaxError, match="is not a valid path"):
        moejax.load(path)


def test_adapter_and_its_base_accept_unusual_names(tmp_path):
    base = tmp_path / UNUSUAL_NAME / "base"
    write_random_checkpoint(base, moejax.GptOssConfig.tiny(num_hidden_layers=1))
    model = add_random_lora(moejax.load(base, mesh="data=1"), ["q_proj"])
    for overwrite in (False, True):
        moejax.save_adapter(model, base.parent / UNUSUAL_NAME, overwrite=overwrite)
    restored = moejax.load(base, mesh="data=1", adapter=base.parent / UNUSUAL_NAME)
    assert_trees_equal(get_float32_weights(restored), get_float32_weights(model))


def test_convert_prints_non_utf8_destination(tmp_path, capfd):
    destination = tmp_path / "a\udcff"
    command = ["convert", str(TINY_DIRECTORY / "hf"), str(destination), "--format", "safetensors"]
    assert main(command) == 0
    assert f"to {tmp_path}/a\\udcff as safetensors" in capfd.readouterr().out
    assert main([*command, "--overwrite", "--json"]) == 0
    assert Path(json.loads(capfd.readouterr().out)["destination"]) == destination
