"""Accesses the variables and submodules of an NNX module by their slash-separated paths."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from moejax.utils.indexing import Shape


def find_nodes[Node](model: nnx.Module, node_type: type[Node]) -> dict[str, Node]:
    """Returns every instance of `node_type` in the graph of `model`, by path."""
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, node_type)
    }


def get_variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Returns every variable by path, such as `model/layers/7/mlp/experts/gate_proj/kernel`."""
    return find_nodes(model, nnx.Variable)


def get_modules(model: nnx.Module) -> dict[str, Any]:
    """Returns every submodule by path. The path of `model` itself is the empty string."""
    return find_nodes(model, nnx.Module)


def get_param_shapes(model: nnx.Module) -> dict[str, Shape]:
    return {path: variable.get_value().shape for path, variable in get_variables(model).items()}


def replace_variables(model: nnx.Module, variables_by_path: Mapping[str, nnx.Variable]) -> None:
    """Assigns each variable to its path in `model`, in place."""
    if not variables_by_path:
        return
    modules = get_modules(model)
    for path, variable in variables_by_path.items():
        module_path, _, attribute = path.rpartition("/")
        setattr(modules[module_path], attribute, variable)


def get_shardings(tree: Any) -> Any:
    """Returns a pytree with the sharding of each array in `tree`."""
    return jax.tree.map(lambda array: array.sharding, tree)
