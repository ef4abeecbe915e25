"""`hash_tensors`, for checkpoints that are too large to read completely."""

from unittest import mock

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from moejax.checkpoint import digest
from moejax.checkpoint.reader import CheckpointReader
from tests.support.cases import TINY_DIRECTORY
from tests.support.writers import finish_gguf


def test_sampled_hash_detects_a_change_in_one_expert(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_MAX_FULL_READ_BYTES", 0)
    path = tmp_path / "model.safetensors"
    save_file({"experts": np.ones((8, 4, 4), "f4"), "head": np.ones((40, 4), "f4")}, path)
    before = digest.hash_tensors(CheckpointReader(path))
    tensors = load_file(path)
    tensors["experts"][5] += 1
    save_file(tensors, path)
    after = digest.hash_tensors(CheckpointReader(path))
    assert [name for name in before if before[name] != after[name]] == ["experts"]


def test_sampled_hash_dequantizes_one_row_of_each_gguf_expert(tmp_path, monkeypatch):
    quantization = gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "gpt-oss")
    for name, shape in {"experts": (8, 50, 32), "head": (90, 32)}.items():
        blocks = gguf.quants.quantize(np.ones(shape, "f4"), quantization)
        writer.add_tensor(name, blocks, raw_dtype=quantization)
    finish_gguf(writer)
    dequantize = mock.Mock(wraps=gguf.quants.dequantize)
    monkeypatch.setattr(gguf.quants, "dequantize", dequantize)
    monkeypatch.setattr(digest, "_MAX_FULL_READ_BYTES", 0)
    digest.hash_tensors(CheckpointReader(tmp_path / "model.gguf"))
    assert {call.args[0].shape[:-1] for call in dequantize.call_args_list} == {(8, 1), (4,)}


def test_sampled_hash_of_chunked_format_respects_the_read_limit(monkeypatch):
    monkeypatch.setattr(digest, "_MAX_FULL_READ_BYTES", 0)
    monkeypatch.setattr(digest, "_MAX_CHUNK_READ_BYTES", 400_000)
    hashes = digest.hash_tensors(CheckpointReader(TINY_DIRECTORY / "tensorstore"))
    hashed_names = {name for name, (_, _, checksum) in hashes.items() if checksum}
    assert {name for name in hashes if "layers/0/" in name} <= hashed_names < hashes.keys()
