"""Samples the weights of a checkpoint before a load or a conversion quantizes or dequantizes them.

`moejax.lora.source_samples` stores these samples, and explains their use.
"""

import functools
from collections.abc import Collection, Mapping

import numpy as np
from jax.sharding import Mesh

from moejax.checkpoint.metadata import METADATA_FILE
from moejax.checkpoint.quantized import dequantize
from moejax.checkpoint.tensor import Weight
from moejax.loading.abstract import make_quantized_spec
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.shards import SlabObserver
from moejax.lora import samples
from moejax.lora.samples import SAMPLE_SIZE, Sample
from moejax.lora.source_samples import SourceSample, parse_source_samples, select_source_sample
from moejax.models.base import is_decoder_param
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, get_index_shape, get_relative_index, intersect_indices
from moejax.utils.math import round_up
lazy from moejax.quant.quantize import quantize_weights  # numba is slow to import

_MAX_GGUF_BLOCK_SIZE = 256


def read_source_samples(checkpoint: ModelCheckpoint) -> dict[str, SourceSample]:
    """Returns the source samples that `checkpoint` records, by path."""
    if checkpoint.reader.is_self_contained:  # metadata beside it belongs to another checkpoint
        return {}
    return parse_source_samples(checkpoint.reader.read_json(METADATA_FILE))


def read_checkpoint_source_samples(
    checkpoint: ModelCheckpoint, paths: Collection[str]
) -> dict[str, Sample]:
    """Returns the most exact known sample of each of `paths` in `checkpoint`."""
    sources = read_source_samples(checkpoint)
    weights = checkpoint.param_weights
    dequantized_bits = checkpoint.dequantized_bits

    def sample_weight(path: str) -> Sample:
        bits = dequantized_bits.get(path)
        block = samples.read_block(path, weights[path], _get_input_count(weights[path], bits, None))
        sample = samples.sample_block(block, weights[path], bits)
        return select_source_sample(sample, sources.get(path))

    return samples.map_paths_in_threads(sample_weight, paths)


def trace_source_samples(
    checkpoint: ModelCheckpoint,
    schemes: Mapping[str, Scheme | None],
    merged: Mapping[str, Weight],
    blocks: Mapping[str, np.ndarray] | None = None,
) -> dict[str, SourceSample]:
    """Returns the source samples of the weights of `checkpoint` after a load or a conversion.

    Args:
        checkpoint: The checkpoint that is read.
        schemes: The new scheme of each path that is quantized, or None if it is dequantized.
        merged: Weights that replace the checkpoint's, and so have no earlier source.
        blocks: Blocks that the caller has already read, by path.
    """
    sources = {
        path: source
        for path, source in read_source_samples(checkpoint).items()
        if path not in merged
    }
    weights = checkpoint.param_weights | dict(merged)
    dequantized_bits = {
        path: bits for path, bits in checkpoint.dequantized_bits.items() if path not in merged
    }

    def sample_weight_source(path: str) -> SourceSample:
        scheme = schemes.get(path)
        bits = dequantized_bits.get(path)
        if blocks and path in blocks:
            block = blocks[path]
        else:
            input_count = _get_input_count(weights[path], bits, scheme)
            block = samples.read_block(path, weights[path], input_count)
        input_sample = samples.sample_block(block, weights[path], bits)
        output_sample = input_sample
        if scheme:
            # Groups are quantized independently, so this block gets the whole weight's codes.
            quantized, _ = quantize_weights(block[: round_up(SAMPLE_SIZE, scheme.group)], scheme)
            output_sample = Sample.from_block(np.asarray(dequantize(quantized, np.float32)))
        return SourceSample(
            output_sample.digest, select_source_sample(input_sample, sources.get(path))
        )

    changed_paths = filter(is_decoder_param, schemes.keys() | dequantized_bits.keys())
    return sources | samples.map_paths_in_threads(sample_weight_source, changed_paths)


class SourceSampleRecorder:
    """Keeps a block of each weight that a load quantizes, so that no chunk is read twice.

    Attributes:
        observers: For `restore_params`: each copies a weight's block out of its slabs.
    """

    def __init__(self, checkpoint: ModelCheckpoint, schemes: Mapping[str, Scheme]) -> None:
        self._checkpoint = checkpoint
        self._schemes = schemes
        self._blocks: dict[str, np.ndarray] = {}
        self.observers: dict[str, SlabObserver] = {}
        dequantized_bits = checkpoint.dequantized_bits
        for path in filter(is_decoder_param, schemes):
            weight = checkpoint.param_weights[path]
            input_count = _get_input_count(weight, dequantized_bits.get(path), schemes[path])
            matrix_shape = make_quantized_spec(path, weight.shape, schemes[path]).matrix_shape
            index = samples.get_block_index(path, matrix_shape, input_count, SAMPLE_SIZE)
            self._blocks[path] = np.zeros(get_index_shape(index), np.float32)
            self.observers[path] = functools.partial(self._copy_sampled_region, path, index)

    def collect_source_samples(self, mesh: Mesh) -> dict[str, SourceSample]:
        """Returns the loaded weights' source samples. Every process of `mesh` must call this."""
        combined = samples.combine_process_shards(self._blocks, mesh)
        blocks = {path: block.reshape(block.shape[-2:]) for path, block in combined.items()}
        return trace_source_samples(self._checkpoint, self._schemes, {}, blocks)

    def _copy_sampled_region(
        self, path: str, block_index: Index, slab_index: Index, slab: np.ndarray
    ) -> None:
        if overlap := intersect_indices(block_index, slab_index):
            values = slab[get_relative_index(overlap, slab_index)]
            self._blocks[path][get_relative_index(overlap, block_index)] = values


def _get_input_count(weight: Weight, dequantized_bits: int | None, scheme: Scheme | None) -> int:
    """Returns how many inputs cover a sample's groups, in `weight` and under a new `scheme`."""
    group_sizes = [scheme.group if scheme else 1]
    if isinstance(weight, QuantizedTensor):
        group_sizes.append(weight.scheme.group)
    elif dequantized_bits is not None:
        group_sizes.append(_MAX_GGUF_BLOCK_SIZE)
    return max(round_up(SAMPLE_SIZE, group_size) for group_size in group_sizes)
