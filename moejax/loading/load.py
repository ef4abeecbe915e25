"""Loads a model from a checkpoint, or initializes one with random weights.

`load_model` is the whole pipeline. It builds an abstract model from the checkpoint's headers, and
then replaces each abstract array with one that is read from storage, shard by shard.
"""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from moejax.errors import MoejaxError
from moejax.files.hub import HubPath
from moejax.files.paths import Source
from moejax.loading import restore
from moejax.loading.abstract import abstract_model, get_quantized_weights
from moejax.loading.adapter import check_earlier_merges, read_adapter
from moejax.loading.memory import check_model_fits
from moejax.loading.model_checkpoint import ConfigSource, ModelCheckpoint
from moejax.loading.provenance import SourceSampleRecorder
from moejax.loading.quantize import RecipeSource
from moejax.loading.random_init import make_random_weight
from moejax.loading.synchronization import assert_same_model, reject_abstract_mesh, synchronize_load
from moejax.lora.adapter import Adapter
from moejax.lora.source_samples import replace_source_samples
from moejax.models.base import LanguageModel
from moejax.models.config import Config
from moejax.ops.registry import Kernels
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.parallel.distributed import propagate_errors
from moejax.parallel.sharding import is_tracing
from moejax.quant.scheme import MXFP4, Scheme
from moejax.utils.pytree import get_variables
from moejax.utils.validation import validate_integer

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `load`, except `config` and `quantize`, which `ModelCheckpoint` takes."""

    mesh: Mesh | str | None = None
    dtype: Any = None
    kernels: Kernels = "auto"
    layers: int | None = None
    adapter: Source | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        reject_abstract_mesh(self.mesh)


def load(
    source: Source,
    *,
    mesh: Mesh | str | None = None,
    dtype: Any = None,
    quantize: RecipeSource = None,
    kernels: Kernels = "auto",
    config: ConfigSource = None,
    layers: int | None = None,
    adapter: Source | None = None,
    progress: bool = True,
) -> LanguageModel:
    """Loads a checkpoint onto a device mesh.

    In a job of several processes, every process that has a device in the mesh calls this.

    Args:
        source: A local directory or file, a bucket URL or a Hugging Face Hub id.
        mesh: A `jax.sharding.Mesh`, or axis sizes such as `"expert=4,tensor=2"`. The default uses
            every device.
        dtype: `"bfloat16"` or `"float32"`. The default rounds no weight.
        quantize: `"mxfp4"`, a quantization plan, or a recipe as a dict or a JSON file. The relative
            quantization error is stored in `model.packing_error`.
        kernels: The backend of the ops: `"auto"`, `"portable"` (XLA only), `"cpu"`, `"gpu"` or
            `"tpu"`.
        config: Replaces the checkpoint's config: a config object, a dict, a `config.json` file or
            another checkpoint.
        layers: Loads only this many decoder layers, from the first.
        adapter: The directory or Hub id of a LoRA adapter, which is applied without merging.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The model, with its weights sharded over the mesh.

    Raises:
        MoejaxError: If an argument is invalid, the checkpoint is missing, corrupt or inconsistent
            with its config, the adapter belongs to another model, or the weights exceed the free
            memory.
    """
    options = LoadOptions(
        mesh=mesh, dtype=dtype, kernels=kernels, layers=layers, adapter=adapter, progress=progress
    )
    warn_if_accelerator_unused()
    with propagate_errors(mesh):
        checkpoint = ModelCheckpoint(source, config, quantize)
    return load_model(checkpoint, options)


def load_model(
    checkpoint: ModelCheckpoint,
    options: LoadOptions,
    before_restore: Callable[[LanguageModel], None] | None = None,
) -> LanguageModel:
    """Loads an opened `checkpoint`, quantized by its recipe.

    It returns the same model in every process of the mesh, or raises in all of them.
    `before_restore` receives that model while it is still abstract.
    """
    with synchronize_load(
        options.mesh,
        sources=(checkpoint.source, checkpoint.config_override, options.adapter),
        dtype=options.dtype,
        quantize=checkpoint.recipe_source,
        kernels=options.kernels,
        layers=options.layers,
    ):
        # These stages read only the config and the headers.
        _validate_options(checkpoint.config, options)
        _read_headers(checkpoint)
        model = _build_abstract_model(checkpoint, options)

        # These stages read weights.
        adapter = _attach_adapter(model, checkpoint, options.adapter)
        if before_restore:
            before_restore(model)
        checkpoint.download_weights()
        schemes = _select_schemes(model, checkpoint, options)
        _restore_weights(model, checkpoint, adapter, schemes, progress=options.progress)

        if adapter and adapter.record:
            adapter.record.check_model(model, checkpoint.source)
        _warn_if_mxfp4_is_lossy(model, checkpoint.recipe_source)
        assert_same_model(options.mesh, model)
    return model


def plan_model(checkpoint: ModelCheckpoint, options: LoadOptions) -> LanguageModel:
    """Returns the abstract model that `load_model` would fill, with any adapter attached."""
    _validate_options(checkpoint.config, options)
    _read_headers(checkpoint)
    model = _build_abstract_model(checkpoint, options)
    _attach_adapter(model, checkpoint, options.adapter)
    return model


def _validate_options(config: Config, options: LoadOptions) -> None:
    """Rejects an invalid mesh, dtype, backend or layer count, by building one abstract layer."""
    abstract_model(
        config.truncate_layers(options.layers).truncate_layers(1),
        mesh=options.mesh,
        dtype=options.dtype or "bfloat16",
        kernels=options.kernels,
    )


def _read_headers(checkpoint: ModelCheckpoint) -> None:
    """Reads the names, shapes and dtypes of the stored tensors."""
    try:
        checkpoint.reader.index  # noqa: B018
    except MoejaxError:
        if not isinstance(checkpoint.reader.directory, HubPath):
            raise
        # A Hub mirror may reject range requests. An invalid header fails again in the next stage.
        checkpoint.download_weights()


def _build_abstract_model(checkpoint: ModelCheckpoint, options: LoadOptions) -> LanguageModel:
    """Matches stored weights to parameters, and checks that the result fits in memory."""
    build_model = functools.partial(
        checkpoint.build_abstract_model,
        dtype=options.dtype,
        quantize=checkpoint.recipe,
        layers=options.layers,
        mesh=options.mesh,
        kernels=options.kernels,
    )
    model = build_model()
    check_model_fits(model, build_model)
    return model


def _attach_adapter(
    model: LanguageModel, checkpoint: ModelCheckpoint, source: Source | None
) -> Adapter | None:
    """Reads the adapter at `source`, if any, and adds its abstract factors to `model`."""
    if source is None:
        return None
    adapter = read_adapter(source, checkpoint)
    adapter.attach_to_model(model)
    return adapter


def _select_schemes(
    model: LanguageModel, checkpoint: ModelCheckpoint, options: LoadOptions
) -> dict[str, Scheme]:
    """Returns the scheme of each parameter that this load quantizes, by path.

    Raises `MoejaxError` if the schemes or the dtype would erase an adapter that was merged earlier.
    """
    param_paths = get_variables(model).keys()
    schemes = {
        path: scheme
        for path, scheme in checkpoint.get_schemes(checkpoint.recipe).items()
        if path in param_paths
    }
    requested_dtype = None if options.dtype is None else model.context.dtype
    check_earlier_merges(checkpoint, schemes, requested_dtype)
    return schemes


def _restore_weights(
    model: LanguageModel,
    checkpoint: ModelCheckpoint,
    adapter: Adapter | None,
    schemes: dict[str, Scheme],
    *,
    progress: bool,
) -> None:
    """Reads every parameter onto its devices, and records the metadata that `save` writes."""
    metadata = checkpoint.read_metadata()
    recorder = SourceSampleRecorder(checkpoint, schemes)
    weights = checkpoint.param_weights
    if adapter:
        weights = {**weights, **adapter.tensors}
    restore.restore_params(model, weights, progress=progress, observers=recorder.observers)
    model.checkpoint_metadata = replace_source_samples(
        metadata, recorder.collect_source_samples(model.mesh)
    )


def _warn_if_mxfp4_is_lossy(model: LanguageModel, quantize: RecipeSource) -> None:
    if model.packing_error and quantize == "mxfp4":
        warnings.warn(
            "these experts were not expanded from MXFP4, so quantization changed them: "
            f"relative error {model.packing_error:.3g}",
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )


def random_model(
    config: Config,
    *,
    seed: int = 0,
    mesh: Mesh | str | None = None,
    dtype: Any = "bfloat16",
    quantize: RecipeSource = None,
    kernels: Kernels = "auto",
) -> LanguageModel:
    """Creates a model with random weights.

    The weights depend only on `seed`, unless `quantize` rounds them. They are generated on the
    host, so this cannot run under `jax.jit`. Under `nnx.eval_shape` it returns their shapes.

    Args:
        config: The architecture, such as `GptOssConfig.tiny()`.
        seed: A non-negative integer that seeds the weights.
        mesh: A `jax.sharding.Mesh`, or axis sizes such as `"expert=4,tensor=2"`. The default uses
            every device.
        dtype: `"bfloat16"` or `"float32"`.
        quantize: `"mxfp4"`, a quantization plan, or a recipe as a dict or a JSON file.
        kernels: The backend of the ops, as for `load`.

    Returns:
        The model, with its weights sharded over the mesh.

    Raises:
        MoejaxError: If an argument is invalid, or the weights exceed the free memory.
    """
    reject_abstract_mesh(mesh)
    with synchronize_load(mesh, dtype=dtype, quantize=quantize, kernels=kernels, seed=seed):
        seed = validate_integer("seed", seed, minimum=0)
        build_model = functools.partial(
            abstract_model, config, mesh=mesh, dtype=dtype, quantize=quantize, kernels=kernels
        )
        model = build_model()
        if is_tracing():
            # The callback never runs under `nnx.eval_shape`, and raises when a jitted caller runs.
            return jax.tree.map(lambda array: jax.pure_callback(_raise_jit_error, array), model)
        check_model_fits(model, build_model)
        _initialize_weights(model, seed)
        assert_same_model(mesh, model)
    return model


def _initialize_weights(model: LanguageModel, seed: int) -> None:
    quantized_weights = get_quantized_weights(model)
    for path, variable in get_variables(model).items():
        is_mxfp4 = path in quantized_weights and quantized_weights[path].scheme == MXFP4
        weight = make_random_weight(path, variable.shape, seed, quantized=is_mxfp4)
        restore.restore_param(variable, weight)


def _raise_jit_error() -> None:
    raise MoejaxError("random_model generates its weights on the host: call it outside jit")
