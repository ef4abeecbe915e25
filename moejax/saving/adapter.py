"""Writes a model's adapter in PEFT's format, with a record of its base model."""

from collections.abc import Collection

import jax
import numpy as np
import safetensors.numpy

from moejax.errors import MoejaxError
from moejax.files import atomic
from moejax.files.bucket import WritablePath
from moejax.files.io import encode_json
from moejax.files.paths import Source
from moejax.lora import peft
from moejax.lora.adapter import ADAPTER_FILES, RECORD_FILE, build_adapter_record
from moejax.lora.inject import get_lora_params, iter_lora_modules, list_lora_targets
from moejax.models.base import LanguageModel, validate_model
from moejax.parallel.distributed import is_main_process, propagate_errors
from moejax.saving import verification


def save_adapter(
    model: LanguageModel, output_directory: Source, *, overwrite: bool = False
) -> None:
    """Writes a model's LoRA adapter in PEFT's format, atomically.

    In a job of several processes, every process of the model's mesh calls this, and the main
    process writes.

    Args:
        model: A model that has an adapter.
        output_directory: A local directory or a bucket URL.
        overwrite: Whether to replace an adapter in `output_directory`.

    Raises:
        MoejaxError: If the model has no adapter, or its modules differ in rank or scale; if
            `output_directory` is not empty and cannot be overwritten; or if a write fails.
    """
    validate_model(model)
    if not get_lora_params(model):
        raise MoejaxError("the model has no adapter to save")
    rank, scale = _get_rank_and_scale(model)
    factors = _gather_factors(model)
    targets = [
        target for target in list_lora_targets(model) if f"{target.paths[0]}/lora/b" in factors
    ]
    tensors: dict[str, np.ndarray] = {}
    for target in targets:
        names = peft.get_tensor_names(model, target, targets)
        tensors.update(zip(names, peft.to_peft_layout(model, target, factors), strict=True))

    with propagate_errors(model.mesh):
        record = build_adapter_record(model, tensors)  # a collective, so every process runs it
        if not is_main_process(model.mesh):
            return
        contents = {
            peft.WEIGHTS_FILE: safetensors.numpy.save(tensors, {"format": "pt"}),
            peft.CONFIG_FILE: encode_json(peft.build_adapter_config(model, targets, rank, scale)),
            RECORD_FILE: encode_json(record),
        }
        destination = atomic.resolve_destination(output_directory)
        with atomic.write_directory_atomically(
            destination, _OWNERSHIP, overwrite=overwrite
        ) as staging:
            for name, content in contents.items():
                (staging / name).write_bytes(content)
            verification.verify_files(staging, contents)


def check_destination(output_directory: Source, *, overwrite: bool) -> None:
    """Raises `MoejaxError` if `save_adapter` would reject these arguments or cannot write."""
    destination = atomic.resolve_destination(output_directory)
    atomic.check_destination(destination, _OWNERSHIP, overwrite=overwrite)


def _get_rank_and_scale(model: LanguageModel) -> tuple[int, float]:
    ranks_and_scales = {
        (module.lora.b.shape[-2], module.lora.scale) for module, _ in iter_lora_modules(model)
    }
    if len(ranks_and_scales) > 1:
        raise MoejaxError(
            "an adapter is saved with one rank and one scale, and this model's modules have "
            f"(rank, scale) = {', '.join(map(str, sorted(ranks_and_scales)))}"
        )
    return ranks_and_scales.pop()


def _gather_factors(model: LanguageModel) -> dict[str, np.ndarray]:
    """Copies each factor to the host, by path. Every process of the mesh must call this."""
    replicated = model.context.mesh_layout.get_sharding()
    factors = {}
    for path, variable in get_lora_params(model).items():
        array = variable.get_value()
        if not array.is_fully_addressable:
            array = jax.device_put(array, replicated)
        factors[path] = np.asarray(array)
    return factors


def _is_output_name(name: str) -> bool:
    return name in ADAPTER_FILES


def _select_owned_files(directory: WritablePath, names: Collection[str]) -> set[str]:
    return set(filter(_is_output_name, names))


_OWNERSHIP = atomic.Ownership("adapter", _select_owned_files, _is_output_name)
