"""Writes gpt-oss with random weights as a GGUF file: MXFP4 experts, and Q8_0 for other matrices.

python -m benchmarks.make_random_gguf FILE [--layers 24] [--experts 32]
"""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GGMLType

import moejax
from moejax.loading.random_init import make_random_array, make_random_quantized_tensor
from moejax.utils.indexing import Shape
from moejax.utils.pytree import get_param_shapes

_CHUNK_COUNT = 64  # of each matrix, which bounds the float32 copy that is quantized


def write_random_gguf(
    output_file: Path, config: moejax.Config, dense_type: GGMLType = GGMLType.Q8_0
) -> None:
    """Writes a gpt-oss or a Phi with the weights of `moejax.random_model`."""
    model = moejax.abstract_model(config)
    partial_file = output_file.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial_file, str(config.gguf_architecture))
    _add_metadata(writer, config)
    shapes = get_param_shapes(model)
    tensors = []
    for fused_specs in model.weight_maps["gguf"].group_paths_by_stored_name(shapes).values():
        path, spec = next(iter(fused_specs.items()))
        out_features = sum(shapes[fused_path][-1] for fused_path in fused_specs)
        shape = (*shapes[path][:-1], out_features)
        ggml_type = _select_ggml_type(path, shape, dense_type)
        stored_shape = (*shape[:-2], shape[-1], shape[-2]) if spec.transposed else shape
        byte_shape = gguf.quant_shape_to_byte_shape(stored_shape, ggml_type)
        byte_count = math.prod(byte_shape)
        writer.add_tensor_info(spec.name, byte_shape, np.dtype("u1"), byte_count, ggml_type)
        tensors.append((path, shape, ggml_type, bool(spec.transposed)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_make_tensor_data(*tensor))
    writer.close()
    partial_file.rename(output_file)


def _add_metadata(writer: gguf.GGUFWriter, config: moejax.Config) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope.theta)
    if isinstance(config, moejax.GptOssConfig):
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_sliding_window(config.sliding_window)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.rope.get_rotary_dim(config.head_dim))
    if yarn := config.rope.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn.factor)
        writer.add_rope_scaling_orig_ctx_len(yarn.original_max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")


def _select_ggml_type(path: str, shape: Shape, dense_type: GGMLType) -> GGMLType:
    if len(shape) == 3:
        return GGMLType.MXFP4
    is_dense_matrix = len(shape) == 2 and not path.endswith("bias") and "router" not in path
    return dense_type if is_dense_matrix else GGMLType.F32


def _make_tensor_data(path: str, shape: Shape, ggml_type: GGMLType, transposed: bool) -> np.ndarray:
    if ggml_type == GGMLType.MXFP4:  # the codes are uniform, so their order does not matter
        quantized = make_random_quantized_tensor(path, shape, seed=0)
        scales = quantized.scales.mT[..., None]
        codes = quantized.codes.view("u1").reshape(*scales.shape[:3], -1)
        return np.concatenate([scales, codes], axis=-1)
    values = make_random_array(path, shape, seed=0)
    chunks = np.array_split(values.T if transposed else values, _CHUNK_COUNT)
    return np.concatenate(
        [gguf.quantize(chunk.astype("f4", order="C"), ggml_type) for chunk in chunks]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--experts", type=int, default=32)
    options = parser.parse_args()
    config = moejax.GptOssConfig(
        num_hidden_layers=options.layers, num_local_experts=options.experts
    )
    write_random_gguf(options.file, config)


if __name__ == "__main__":
    main()
