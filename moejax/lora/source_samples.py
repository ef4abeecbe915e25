"""Stores a sample of each weight as it was before moejax quantized or dequantized it.

Quantization error hides the difference between a model and its fine-tunes. With the source's
samples, an adapter is checked against a quantized model as exactly as against its source.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from moejax.checkpoint.metadata import METADATA_FILE
from moejax.errors import MoejaxError
from moejax.files.io import decode_json, encode_json
from moejax.lora.samples import Sample, sample_model
from moejax.models.base import CheckpointMetadata, LanguageModel

_SOURCES_KEY = "sources"  # in moejax.json


class SourceSample(NamedTuple):
    """The sample of a weight's source. It applies while the weight's sample has `digest`."""

    digest: str
    sample: Sample


def get_source_samples(metadata: CheckpointMetadata | None) -> dict[str, SourceSample]:
    """Returns the source samples that `replace_source_samples` stored in `metadata`, by path."""
    if metadata is None or METADATA_FILE not in metadata.auxiliary_files:
        return {}
    return parse_source_samples(decode_json(metadata.auxiliary_files[METADATA_FILE], METADATA_FILE))


def replace_source_samples(
    metadata: CheckpointMetadata, sources: Mapping[str, SourceSample]
) -> CheckpointMetadata:
    """Returns `metadata` with `sources`, as the part of `moejax.json` that a save carries over."""
    auxiliary_files = dict(metadata.auxiliary_files)
    auxiliary_files.pop(METADATA_FILE, None)
    if sources:
        entries = {
            path: {"digest": source.digest, **source.sample.to_dict()}
            for path, source in sorted(sources.items())
        }
        auxiliary_files[METADATA_FILE] = encode_json({_SOURCES_KEY: entries})
    return dataclasses.replace(metadata, auxiliary_files=auxiliary_files)


def parse_source_samples(document: Mapping[str, Any]) -> dict[str, SourceSample]:
    """Returns the source samples in the parsed content of `moejax.json`, by path."""
    try:
        return {
            path: SourceSample(fields["digest"], Sample.from_dict(fields))
            for path, fields in document.get(_SOURCES_KEY, {}).items()
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise MoejaxError(f"{METADATA_FILE} has invalid {_SOURCES_KEY}: {error!r}") from error


def get_model_source_samples(model: LanguageModel) -> dict[str, Sample]:
    """Returns the most exact known sample of each weight of `model`, by path.

    Every process of the model's mesh must call this.
    """
    sources = get_source_samples(model.checkpoint_metadata)
    return {
        path: select_source_sample(sample, sources.get(path))
        for path, sample in sample_model(model).items()
    }


def select_source_sample(sample: Sample, source: SourceSample | None) -> Sample:
    """Returns the source's sample, unless the weight has changed since that was recorded."""
    return source.sample if source and source.digest == sample.digest else sample
