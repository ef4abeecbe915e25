"""Writes checkpoints in other formats and layouts, using those formats' own libraries."""

import json
import math
import string

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

GGMLType = gguf.GGMLQuantizationType

# Substitutions from transformers' tensor names to those of gpt-oss's `original` directory.
_ORIGINAL_NAMES = {
    "model.layers": "block",
    "model.embed_tokens": "embedding",
    "model.norm.weight": "norm.scale",
    "lm_head": "unembedding",
    "input_layernorm.weight": "attn.norm.scale",
    "post_attention_layernorm.weight": "mlp.norm.scale",
    "self_attn.q_proj": "attn.qkv",
    "self_attn.o_proj": "attn.out",
    "self_attn.sinks": "attn.sinks",
    "mlp.router": "mlp.gate",
    "experts.gate_up_proj_bias": "mlp1_bias",
    "experts.down_proj_bias": "mlp2_bias",
    "experts.gate_up_proj_": "mlp1_weight.",
    "experts.down_proj_": "mlp2_weight.",
}
_UNRENAMED_CONFIG_KEYS = (
    "num_hidden_layers",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "head_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
    "rope_theta",
)
_CONFIG_KEYS_BY_GGUF_FIELD = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "sliding_window": "sliding_window",
    "rope_freq_base": "rope_theta",
}
_ITEMSIZES = {"BF16": 2, "F32": 4, "I64": 8, "BOOL": 1}


def _read_tensors_and_config(source):
    return load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())


def write_original_checkpoint(source, directory):
    """Writes the MXFP4 gpt-oss checkpoint `source` in OpenAI's original layout."""
    tensors, config = _read_tensors_and_config(source)
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name] = np.concatenate(parts)
    renamed_tensors = {}
    for name, tensor in tensors.items():
        for hf_name, original_name in _ORIGINAL_NAMES.items():
            name = name.replace(hf_name, original_name)
        renamed_tensors[name] = tensor
    original_config = {key: config[key] for key in _UNRENAMED_CONFIG_KEYS} | {
        "swiglu_limit": 7.0,
        "num_experts": config["num_local_experts"],
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "rope_scaling_factor": 32.0,
        "rope_ntk_alpha": 1,
        "rope_ntk_beta": 32,
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(original_config))
    save_file(renamed_tensors, directory / "model.safetensors")
    return directory


def finish_gguf(writer, *, write_tensors=True):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if write_tensors:
        writer.write_tensors_to_file()
    else:
        writer.write_ti_data_to_file()
    writer.close()


def write_gguf(source, file, *, dense_type=None, add_tokenizer=None, **options):
    """Writes the MXFP4 gpt-oss checkpoint `source` as GGUF.

    Args:
        source: A directory in transformers' layout.
        file: The output file.
        dense_type: The GGML type of the matrices other than experts and routers.
        add_tokenizer: Is called with the writer, to add the tokenizer's keys.
        **options: Passed to `GGUFWriter`.
    """
    tensors, config = _read_tensors_and_config(source)
    writer = gguf.GGUFWriter(file, "gpt-oss", **options)
    for field, key in _CONFIG_KEYS_BY_GGUF_FIELD.items():
        getattr(writer, f"add_{field}")(config[key])
    writer.add_context_length(131072)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32.0)
    writer.add_rope_scaling_orig_ctx_len(4096)
    if add_tokenizer:
        add_tokenizer(writer)

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, config["num_hidden_layers"])
    for hf_name, tensor in _convert_experts_to_ggml(tensors).items():
        name = name_map.get_name(hf_name.replace("sinks", "sinks.weight"), (".weight", ".bias"))
        is_dense_matrix = tensor.ndim == 2 and name.endswith("weight") and "gate_inp" not in name
        if dense_type and is_dense_matrix:
            blocks = gguf.quantize(tensor.astype("f4"), dense_type)
            writer.add_tensor(name, blocks, raw_dtype=dense_type)
        elif tensor.dtype == np.uint8:
            writer.add_tensor(name, tensor, raw_dtype=GGMLType.MXFP4)
        else:
            writer.add_tensor(name, tensor.astype("f4"))
    finish_gguf(writer)
    return file


def _convert_experts_to_ggml(tensors):
    """Converts OpenAI's MXFP4 blocks to GGML's, and separates the gate and up projections."""
    converted = {name: tensor for name, tensor in tensors.items() if "experts" not in name}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        code_pairs = tensors[f"{name}_blocks"]
        codes = np.stack([code_pairs & 15, code_pairs >> 4], -1).reshape(*code_pairs.shape[:-1], 32)
        blocks = [tensors[f"{name}_scales"][..., None], codes[..., :16] | codes[..., 16:] << 4]
        rows = np.concatenate(blocks, -1).reshape(*code_pairs.shape[:2], -1)
        indices = {"gate": np.s_[:, ::2], "up": np.s_[:, 1::2]} if "gate" in name else {"down": ...}
        for projection, index in indices.items():
            module_name = f"{name.rpartition('.')[0]}.{projection}_proj"
            converted[f"{module_name}.weight"] = rows[index].copy()
            converted[f"{module_name}.bias"] = tensors[f"{name}_bias"][index].copy()
    return converted


def write_safetensors_header(file, tensors):
    """Writes a safetensors file with no data. `tensors` maps each name to a dtype and a shape."""
    header = {}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        size = _ITEMSIZES[dtype] * math.prod(map(int, shape))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    encoded = json.dumps(header).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded)


def rewrite_gguf(file, rename):
    """Applies `rename` to the tensor names of an unquantized projector file."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(file.with_suffix(".new"), "clip")
    for key, field in reader.fields.items():
        if key.startswith("clip."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data)
    finish_gguf(writer)
    file.with_suffix(".new").replace(file)


def write_letter_tokenizer(directory, special_tokens=(), first_special_id=90, **tokenizer_config):
    """Writes a character-level tokenizer that fits the tiny vocabulary of the family cases."""
    fillers = [f"<{number}>" for number in range(96)]
    letters = [*"\n :", *string.ascii_letters, *fillers][:first_special_id]
    vocabulary = {token: index for index, token in enumerate([*letters, *special_tokens])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


def write_gguf_keys(file, architecture, keys, tensors):
    """Writes a GGUF file with the metadata `keys`, which include their prefixes, and `tensors`."""
    writer = gguf.GGUFWriter(file, architecture)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    finish_gguf(writer)
    return file


def write_qwen3_gguf(source, file, extra_keys):
    """Writes the dense Qwen3 checkpoint `source` with `extra_keys`, which have no prefix."""
    tensors, config = _read_tensors_and_config(source)
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
    }
    keys = {f"qwen3.{key}": value for key, value in (keys | extra_keys).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    tensors = {
        names.get_name(name, [".weight"]): tensor.astype("f4") for name, tensor in tensors.items()
    }
    return write_gguf_keys(file, "qwen3", keys, tensors)
