"""Builds abstract models, whose parameters have a shape, a dtype and a sharding, and no values."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from moejax.checkpoint.weight_map import has_output_major_layout
from moejax.errors import MoejaxError
from moejax.layers.context import ModelContext, QuantizedParam
from moejax.loading.quantize import (
    RecipeSource,
    find_model_candidates,
    resolve_recipe,
    select_rules,
)
from moejax.models.base import LanguageModel
from moejax.models.config import Config
from moejax.models.registry import get_model_class
from moejax.ops.registry import Kernels, resolve_backend
from moejax.parallel.sharding import make_abstract_mesh, resolve_mesh_layout
from moejax.quant.recipe import Recipe
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor, get_matrix_shape
from moejax.utils.indexing import Shape
from moejax.utils.math import round_up
from moejax.utils.pytree import find_nodes, get_param_shapes, get_variables, replace_variables


def abstract_model(
    config: Config,
    *,
    mesh: Mesh | AbstractMesh | str | None = None,
    dtype: Any = "bfloat16",
    quantize: RecipeSource = None,
    kernels: Kernels = "auto",
) -> LanguageModel:
    """Creates a model in which each array is a `jax.ShapeDtypeStruct`. It allocates no memory.

    Args:
        config: The architecture, such as `GptOssConfig.tiny()`.
        mesh: A `jax.sharding.Mesh`, or axis sizes such as `"expert=4,tensor=2"`. The default uses
            every device. With a `jax.sharding.AbstractMesh`, the model can be traced and lowered
            for devices that this machine does not have.
        dtype: `"bfloat16"` or `"float32"`.
        quantize: `"mxfp4"`, a quantization plan, or a recipe as a dict or a JSON file.
        kernels: The backend of the ops, as for `load`.

    Returns:
        The abstract model.

    Raises:
        MoejaxError: If an argument is invalid, or the mesh does not divide the model's axes.
    """
    if not isinstance(config, Config):
        raise MoejaxError(f"expected a config, such as GptOssConfig.tiny(), not {config!r:.80}")
    recipe = resolve_recipe(quantize)
    mesh_layout = resolve_mesh_layout(mesh, config.axis_sizes)
    device = mesh_layout.mesh.local_devices[0] if isinstance(mesh_layout.mesh, Mesh) else None
    context = ModelContext(mesh_layout, _parse_dtype(dtype), resolve_backend(kernels, device))
    # A family's constructor takes its config and the context, and builds its own decoder.
    model_class: Callable[..., LanguageModel] = get_model_class(config.model_type)
    model = model_class(config, context)
    if recipe:
        _apply_recipe(model, recipe)
    return model


def build_unsharded_abstract_model(config: Config) -> LanguageModel:
    """Returns an unquantized abstract model on no device, for its parameters' paths and shapes."""
    return abstract_model(config, mesh=make_abstract_mesh(1, config.axis_sizes))


def replace_kernels(model: LanguageModel, kernels: Kernels) -> LanguageModel:
    """Returns a model that shares the arrays of `model`, and runs on the backend `kernels`."""
    template = abstract_model(
        model.config, mesh=model.mesh, dtype=model.context.dtype, kernels=kernels
    )
    install_quantized_params(template, get_quantized_weights(model))
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(model))


def get_quantized_weights(model: nnx.Module) -> dict[str, QuantizedTensor]:
    """Returns the value of each quantized parameter, by path."""
    return {path: param.get_value() for path, param in find_nodes(model, QuantizedParam).items()}


def make_quantized_spec(path: str, shape: Shape, scheme: Scheme) -> QuantizedTensor:
    """Returns the abstract result of quantizing the parameter at `path`.

    A quantized embedding has the layout of the LM head, so that the two can be tied.
    """
    transposed = has_output_major_layout(path)
    matrix_shape = get_matrix_shape(shape, 2) if transposed else shape
    spec = QuantizedTensor.make_abstract_tensor(matrix_shape, scheme)
    return dataclasses.replace(spec, shape=shape, transposed=transposed)


def install_quantized_params(
    model: LanguageModel, specs: Mapping[str, QuantizedTensor]
) -> dict[str, QuantizedParam]:
    """Replaces parameters of `model` with abstract quantized ones, and returns those by path.

    The inputs of each matrix are padded, so that every shard holds whole quantization groups.

    Args:
        model: The model to modify.
        specs: The shape, scheme and part dtypes of each new parameter, by path.
    """
    context = model.context
    variables = get_variables(model)

    def get_padded_in_features(path: str) -> int:
        spec = specs[path]
        input_axis = variables[path].axes[-1 if spec.transposed else -2]
        shard_count = context.mesh_layout.get_shard_count(input_axis)
        return round_up(spec.matrix_shape[-2], spec.scheme.alignment * shard_count)

    def build_param(path: str) -> QuantizedParam:
        spec = specs[path]
        axes = variables[path].axes
        *stack_shape, _, out_features = spec.matrix_shape
        # The outputs of an expert's gate and up projections are the inputs of its down projection.
        down_path = path.rsplit("/", 2)[0] + "/down_proj/kernel"
        if stack_shape and axes[-1] and down_path in specs:
            out_features = get_padded_in_features(down_path)
        padded_shape = (*stack_shape, get_padded_in_features(path), out_features)
        partition_specs = context.get_weight_specs(spec, axes)

        def build_part(name: str, part: Any) -> jax.ShapeDtypeStruct:
            shape = spec.get_part_shape(name, padded_shape)
            sharding = NamedSharding(model.mesh, getattr(partition_specs, name))
            return jax.ShapeDtypeStruct(shape, part.dtype, sharding=sharding)

        return QuantizedParam(spec.map_parts(build_part), axes=axes)

    params = {path: build_param(path) for path in specs}
    replace_variables(model, params)
    return params


def _apply_recipe(model: LanguageModel, recipe: Recipe) -> None:
    """Quantizes the parameters of the abstract `model` that `recipe` selects."""
    shapes = get_param_shapes(model)
    candidates = find_model_candidates(model, shapes, {path: [path] for path in shapes})
    specs = {
        path: make_quantized_spec(path, shapes[path], rule.scheme)
        for path, rule in select_rules(recipe, candidates, {}).items()
    }
    install_quantized_params(model, specs)


def _parse_dtype(dtype: Any) -> np.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    if name == "float16":
        raise MoejaxError("float16 overflows in these models' activations: use bfloat16 or float32")
    if name not in ("bfloat16", "float32"):
        raise MoejaxError(f"unknown dtype {name!r}: use bfloat16 or float32")
    return jnp.dtype(name)
