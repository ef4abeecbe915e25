"""Checkpoints of three small tensors, for tests of storage that need no model."""

import numpy as np

from moejax.checkpoint.reader import CheckpointReader
from moejax.checkpoint.tensor import LazyTensor
from moejax.saving import stream
from moejax.saving.layout import build_tensor_specs
from moejax.saving.save import write_checkpoint

FORMATS = ["tensorstore", "orbax", "safetensors"]
FILE_NAMES = [
    *("a\\b", "a\\", "\\", "a\\..\\b", "100%41", "a#b?c=d", " a b ", "a\nb", "[a]*{b}", "a|b:c"),
    *("a.", "...", "~missing-user", ".__lock", "a.__lock", "a.json", "é三", "a\udcff", "x" * 255),
]


def save_values(destination, value, format="tensorstore", overwrite=False):
    """Saves tensors that are filled with `value`. The tensor `w` has 8 chunks."""
    shapes = {"w": (16, 512), "b": (8,), "scalar": ()}
    tensors = {
        name: LazyTensor.from_array(name, np.full(shape, value, "f4"))
        for name, shape in shapes.items()
    }
    specs = build_tensor_specs(tensors, format)
    auxiliary_files = {"config.json": b"{}"}
    write_checkpoint(
        destination, format, specs, auxiliary_files, overwrite=overwrite, progress=False
    )


def read_value(source):
    """Returns the value that fills every tensor of a checkpoint that `save_values` wrote."""
    tensors = CheckpointReader(source).weights.values()
    assert len(tensors) == 3
    [value] = {value for tensor in tensors for value in np.unique(tensor.read())}
    return value


def read_tree(directory):
    """Returns the content of every file below `directory`, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def run_after_arrays_are_written(monkeypatch, action):
    """Makes the next save call `action` with its staging directory, before it verifies that."""
    write_arrays = stream.write_arrays

    def write_and_run_callback(create_writer, directory, *args, **kwargs):
        monkeypatch.setattr(stream, "write_arrays", write_arrays)
        result = write_arrays(create_writer, directory, *args, **kwargs)
        action(directory)
        return result

    monkeypatch.setattr(stream, "write_arrays", write_and_run_callback)
