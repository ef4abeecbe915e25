"""The tensor lists of published checkpoints, and header-only files that reproduce them."""

import collections
import gzip
import json
import math

import gguf
import numpy as np

from tests.support.cases import DATA_DIRECTORY
from tests.support.writers import GGMLType, finish_gguf, write_safetensors_header


def read_manifest(name):
    compressed = (DATA_DIRECTORY / "manifests" / f"{name}.json.gz").read_bytes()
    return json.loads(gzip.decompress(compressed))


def write_inkling_headers(directory):
    """Writes Inkling's shard headers, index and quantization recipe, and returns its manifest."""
    manifest = read_manifest("inkling.quant-plan")
    tensors_by_shard = collections.defaultdict(dict)
    for name, entry in manifest["manifest"].items():
        tensors_by_shard[entry["shard"]][name] = (entry["dtype"], entry["shape"])
    for shard_name, tensors in tensors_by_shard.items():
        write_safetensors_header(directory / shard_name, tensors)
    index = {"weight_map": {name: entry["shard"] for name, entry in manifest["manifest"].items()}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    (directory / "recipe.json").write_text(json.dumps(manifest["recipe"]))
    return manifest


def write_moondream_header(path):
    """Writes the header of moondream2's text model as a GGUF file, and returns its manifest."""
    manifest = read_manifest("moondream2.gguf-dump")
    writer = gguf.GGUFWriter(path, "phi2")
    for key, value in list(manifest["metadata"].items())[1:]:
        # The manifest abbreviates a long array to its length.
        if isinstance(value, str) and value.startswith("... ("):
            value = [1 if "type" in key else "a"] * int(value[5:].split()[0])
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    # The manifest omits the first tensor.
    embedding = {"name": "token_embd.weight", "shape": [2048, 51200], "type": 2}
    for tensor in [embedding, *manifest["tensors"]]:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor["type"]]
        num_bytes = math.prod(tensor["shape"]) // block_size * block_bytes
        shape = tensor["shape"][::-1]
        ggml_type = GGMLType(tensor["type"])
        writer.add_tensor_info(tensor["name"], shape, np.dtype("f4"), num_bytes, ggml_type)
    finish_gguf(writer, write_tensors=False)
    return manifest
