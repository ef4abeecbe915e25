"""GGML's block-quantized types.

Four are repacked losslessly into moejax's schemes. The gguf package dequantizes the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
lazy from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError
from moejax.quant.scheme import MXFP4, Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Shape

# Repacking makes many passes over its input, so it works on batches that fit in the CPU cache.
_BATCH_BYTES = 1 << 18
_UNQUANTIZED_DTYPES: dict[str, DTypeLike] = {
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
}

# Takes `[block_count, block_bytes]` bytes, and returns one part of each block as a row.
type _BlockTransform = Callable[[np.ndarray], np.ndarray]


def get_type_name(ggml_type: int) -> str:
    return GGMLQuantizationType(ggml_type).name


def get_stored_layout(ggml_type: int, shape: Shape) -> tuple[Shape, np.dtype]:
    """Returns the shape and dtype of a tensor in the file, where quantized rows are bytes."""
    type_name = get_type_name(ggml_type)
    if type_name in _UNQUANTIZED_DTYPES:
        return shape, np.dtype(_UNQUANTIZED_DTYPES[type_name])
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(ggml_type)]
    if not shape or shape[-1] % block_size:
        raise ValueError(
            f"the rows of shape {list(shape)} are not a multiple of the block size of {type_name}, "
            f"{block_size}"
        )
    return (*shape[:-1], shape[-1] // block_size * block_bytes), np.dtype(np.uint8)


def decode_tensor(stored: LazyTensor, ggml_type: int, shape: Shape) -> LazyTensor:
    """Returns the values of `stored`, which are dequantized to float32 if it is quantized."""
    type_name = get_type_name(ggml_type)
    if type_name in _UNQUANTIZED_DTYPES:
        return stored

    def dequantize_rows(rows: np.ndarray) -> np.ndarray:
        try:
            return quants.dequantize(rows, GGMLQuantizationType(ggml_type))
        except NotImplementedError:
            raise MoejaxError(
                f"{stored.name} is {type_name}, which the gguf package cannot dequantize"
            ) from None

    return stored.map_rows(len(shape) - 1, shape[-1:], np.float32, dequantize_rows)


def repack_tensor(stored: LazyTensor, ggml_type: int, shape: Shape) -> QuantizedTensor | None:
    """Returns `stored` as a quantized weight, or None if no scheme represents it exactly."""
    repacker = _REPACKERS.get(get_type_name(ggml_type))
    if not repacker or len(shape) not in (2, 3):
        return None
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(ggml_type)]
    batch_size = _BATCH_BYTES // block_bytes

    def derive_quantized_part(
        extract: _BlockTransform, row_length: int, dtype: DTypeLike
    ) -> LazyTensor:
        def repack_rows(rows: np.ndarray) -> np.ndarray:
            blocks = rows.reshape(-1, block_bytes)
            output = np.empty((*rows.shape[:-1], row_length), dtype)
            output_blocks = output.view(np.uint8).reshape(len(blocks), -1)
            for start in range(0, len(blocks), batch_size):
                batch = slice(start, start + batch_size)
                output_blocks[batch] = extract(blocks[batch]).view(np.uint8)
            return output

        return stored.map_rows(len(shape) - 1, (row_length,), dtype, repack_rows).mT

    scheme = repacker.scheme
    in_features = shape[-1]
    codes = derive_quantized_part(
        repacker.extract_codes, scheme.count_words(in_features), np.uint32
    )
    scales = derive_quantized_part(
        repacker.extract_scales, scheme.count_groups(in_features), repacker.scale_dtype
    )
    return QuantizedTensor(codes, scales, shape=shape, scheme=scheme, transposed=True)


def _pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs `codes`, one per byte, into a stream of `bits` bits each. It overwrites `codes`.

    Each 64-bit word has 8 codes. Three rounds merge adjacent fields of 8, 16 and 32 bits.
    """
    words = codes.view(np.uint64)
    for field_bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        low_fields = words & np.uint64(mask)
        words ^= low_fields
        words >>= np.uint64(field_bits - bits * field_bits // 8)
        words |= low_fields
    return words.astype(np.uint32) if bits == 4 else words[..., None].view(np.uint8)[..., :bits]


def _reorder_nibbles(nibbles: np.ndarray) -> np.ndarray:
    """Puts 32 codes in sequence. In GGML, byte j has code j in its low nibble and code j + 16."""
    words = nibbles.view("V16").copy().view(np.uint64)  # numpy copies 16-byte items the fastest
    mask = np.uint64(0x0F0F0F0F0F0F0F0F)
    halves = [
        _pack_codes((words >> np.uint64(shift) & mask).view(np.uint8), 4).view(np.uint64)
        for shift in (0, 4)
    ]
    return np.concatenate(halves, axis=1)


def _extract_q6_k_codes(blocks: np.ndarray) -> np.ndarray:
    """Joins the low 4 and high 2 bits, which take 64 and 32 bytes for each half of a block."""
    low_shifts = np.arange(0, 8, 4, dtype=np.uint8)[:, None]
    high_shifts = np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    low_bits = blocks[:, :128].reshape(-1, 2, 1, 64) >> low_shifts & 15
    high_bits = blocks[:, 128:192].reshape(-1, 2, 1, 32) >> high_shifts & 3
    codes = low_bits.reshape(-1, 256) | high_bits.reshape(-1, 256) << 4
    return _pack_codes(codes, 6).reshape(-1, 192)


def _extract_q6_k_scales(blocks: np.ndarray) -> np.ndarray:
    """Multiplies each group's scale by the block's. float32 represents the product exactly."""
    block_scales = np.ascontiguousarray(blocks[:, 208:]).view(np.float16).astype(np.float32)
    return block_scales * blocks[:, 192:208].view(np.int8)


class _Repacker(NamedTuple):
    scheme: Scheme
    extract_codes: _BlockTransform
    extract_scales: _BlockTransform
    scale_dtype: DTypeLike


_REPACKERS = {
    "MXFP4": _Repacker(
        MXFP4,
        extract_codes=lambda blocks: _reorder_nibbles(blocks[:, 1:]),
        extract_scales=lambda blocks: blocks[:, :1],
        scale_dtype=np.uint8,
    ),
    "Q4_0": _Repacker(
        Scheme("affine", 4, 32),
        extract_codes=lambda blocks: _reorder_nibbles(blocks[:, 2:]),
        extract_scales=lambda blocks: blocks[:, :2],
        scale_dtype=np.float16,
    ),
    "Q8_0": _Repacker(
        Scheme("affine", 8, 32),
        extract_codes=lambda blocks: blocks[:, 2:] ^ 128,  # from two's complement to offset binary
        extract_scales=lambda blocks: blocks[:, :2],
        scale_dtype=np.float16,
    ),
    "Q6_K": _Repacker(
        Scheme("affine", 6, 16), _extract_q6_k_codes, _extract_q6_k_scales, np.float32
    ),
}
