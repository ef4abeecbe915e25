"""Regenerates `data/packed`: matrices quantized and dequantized by MLX and compressed-tensors.

python -m tests.golden.generate_quantization_golden    # needs torch, mlx and compressed-tensors
"""

import json

import mlx.core as mx
import numpy as np
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

from tests.support.cases import DATA_DIRECTORY

MATRIX = np.random.RandomState(0).normal(0.01, 0.05, (12, 128)).astype(np.float32)
MLX_CASES = [  # mode, bits, group size
    ("affine", 2, 32),
    ("affine", 3, 64),
    ("affine", 4, 128),
    ("affine", 5, 32),
    ("affine", 6, 64),
    ("affine", 8, 128),
    ("mxfp4", 4, 32),
    ("nvfp4", 4, 16),
]
NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
    "zp_dtype": torch.float8_e4m3fn,
}
COMPRESSED_TENSORS_CASES = {
    "symmetric4": {"num_bits": 4, "group_size": 32},
    "asymmetric4": {"num_bits": 4, "group_size": 128, "symmetric": False},
    "asymmetric3": {"num_bits": 3, "group_size": 64, "symmetric": False},
    "channel8": {"num_bits": 8, "strategy": "channel"},
    "nvfp4": NVFP4,
}


def write_mlx_checkpoint(directory):
    tensors = {}
    quantization_config = {}
    expected = {}
    for mode, bits, group_size in MLX_CASES:
        name = f"{mode}{bits}"
        options = {"mode": mode, "bits": bits, "group_size": group_size}
        dtype = mx.float16 if bits % 2 else mx.bfloat16
        parts = mx.quantize(mx.array(MATRIX).astype(dtype), **options)
        for suffix, part in zip(("weight", "scales", "biases"), parts, strict=False):
            tensors[f"{name}.{suffix}"] = part
        codes, *scales_and_biases = parts
        if mode == "affine":
            scales_and_biases = [part.astype(mx.float32) for part in scales_and_biases]
        dequantized = mx.dequantize(codes, *scales_and_biases, **options)
        expected[f"{name}.weight"] = np.array(dequantized.astype(mx.float32))
        quantization_config[name] = options
    directory.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(directory / "model.safetensors"), tensors)
    (directory / "config.json").write_text(json.dumps({"quantization": quantization_config}) + "\n")
    np.savez_compressed(directory / "expected.npz", **expected)


def compress_weight(weight, **options):
    """Returns the compressed tensors of one module, and their dequantized values."""
    arguments = quantization.QuantizationArgs(**options)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    groups = weight.reshape(len(weight), -1, options.get("group_size", weight.shape[1]))
    state = {"weight": weight}
    compressor = PackedQuantizationCompressor
    if options.get("type") == "float":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        compressor = NVFP4PackedCompressor
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale")
    )
    tensors = compressor.compress(state, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"].float().numpy()


def write_compressed_tensors_checkpoint(directory):
    tensors = {}
    expected = {}
    for name, options in COMPRESSED_TENSORS_CASES.items():
        parts, expected[f"{name}.weight"] = compress_weight(torch.tensor(MATRIX), **options)
        tensors |= {f"{name}.{key}": part.contiguous() for key, part in parts.items()}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    np.savez_compressed(directory / "expected.npz", **expected)


if __name__ == "__main__":
    write_mlx_checkpoint(DATA_DIRECTORY / "packed/mlx")
    write_compressed_tensors_checkpoint(DATA_DIRECTORY / "packed/compressed-tensors")
