"""Reads a LoRA adapter, and checks it and any earlier merge against an opened checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax.checkpoint.tensor import LazyTensor
from moejax.files.atomic import resolve_committed_directory
from moejax.files.hub import HubPath
from moejax.files.io import read_json
from moejax.files.paths import Source
from moejax.files.source import resolve_source
from moejax.loading import provenance
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.lora import peft, peft_config, retention, samples
from moejax.lora.adapter import ADAPTER_FILES, Adapter, AdapterRecord
from moejax.lora.fingerprint import Fingerprint, hash_version_1_weights
from moejax.lora.inject import list_lora_targets
from moejax.lora.merge import get_merge_count
from moejax.quant.scheme import Scheme


def read_adapter(
    source: Source, checkpoint: ModelCheckpoint, *, is_bounded: bool = True
) -> Adapter:
    """Reads an adapter, and checks that it belongs to `checkpoint`.

    Args:
        source: The adapter's directory, bucket URL or Hub id.
        checkpoint: The base model. Its weights are downloaded if the adapter has a fingerprint.
        is_bounded: Whether to compare only as many weights as `samples.MAX_READ_BYTES` allows. The
            caller then completes the check with `AdapterRecord.check_model`, after loading.
    """
    directory = resolve_committed_directory(resolve_source(source)[0])
    if isinstance(directory, HubPath):
        directory = directory.download_files(ADAPTER_FILES)
    adapter_config = read_json(directory / peft.CONFIG_FILE)
    peft_config.validate_config(adapter_config, directory)
    record = AdapterRecord.from_directory(directory)
    if record:
        checkpoint.download_weights()
        difference = _compare_fingerprint(record.fingerprint, checkpoint, is_bounded=is_bounded)
        record.raise_base_mismatch(difference, checkpoint.source)
    model = checkpoint.unsharded_abstract_model
    return Adapter.from_directory(directory, adapter_config, record, model)


def _compare_fingerprint(
    expected: Fingerprint | str, checkpoint: ModelCheckpoint, *, is_bounded: bool
) -> str | None:
    """Returns how `checkpoint` differs from the base model `expected`, or None."""
    weights = checkpoint.param_weights
    if isinstance(expected, str):
        actual_hash = hash_version_1_weights(weights, LazyTensor.read, checkpoint.hf_config)
        return None if actual_hash == expected else "its fingerprint differs"
    weights = {path: weight for path, weight in weights.items() if path in expected.samples}
    paths = samples.select_within_budget(weights) if is_bounded else list(weights)
    actual_samples = provenance.read_checkpoint_source_samples(checkpoint, paths)
    actual = Fingerprint(actual_samples, get_merge_count(checkpoint.hf_config))
    return expected.find_difference(actual)


def check_earlier_merges(
    checkpoint: ModelCheckpoint, schemes: Mapping[str, Scheme], dtype: Any
) -> None:
    """Rejects `schemes`, by path, or a `dtype` that would erase an update merged earlier."""
    if not get_merge_count(checkpoint.hf_config):
        return
    checkpoint.download_weights()
    weights = checkpoint.param_weights
    targets = list_lora_targets(checkpoint.unsharded_abstract_model)
    kernel_paths = {f"{path}/kernel" for target in targets for path in target.paths}
    storage_types: dict[str, retention.StorageType] = {}
    # A weight with a recorded source has not changed since it was last quantized.
    for path in kernel_paths - provenance.read_source_samples(checkpoint).keys():
        weight = weights[path]
        if path in schemes:
            storage_types[path] = schemes[path]
        elif isinstance(weight, LazyTensor) and dtype == jnp.bfloat16 and weight.dtype != dtype:
            storage_types[path] = np.dtype(dtype)
    retention.check_merged_weights(weights, storage_types)
