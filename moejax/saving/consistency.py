"""Checks that loading a saved model will rebuild the model that is in memory.

A checkpoint stores weights and a config. Everything else, such as a layer's window or its number
of active experts, is rebuilt from that config, so an edit to a module would be lost.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from moejax.errors import MoejaxError
from moejax.loading.abstract import abstract_model, build_unsharded_abstract_model
from moejax.loading.model_checkpoint import parse_config
from moejax.models.base import LanguageModel
from moejax.models.config import Config
from moejax.utils.pytree import get_param_shapes

# The config is what modules are compared with. The others are chosen again by each load.
_UNCOMPARED_ATTRIBUTES = ("config", "context", "checkpoint_metadata", "packing_error")
_FLAX_ATTRIBUTE_PREFIX = "_pytree__"


def validate_model_matches_config(model: LanguageModel, config: Config) -> None:
    """Raises `MoejaxError` if saving `model` with `config` would lose an edit.

    A `config` other than `model.config` is the caller's explicit override, so it may differ from
    a model that was not edited, except in the shapes of parameters.
    """
    difference = _find_first_difference(model, config)
    if difference is None:
        return
    is_override = config != model.config and _find_first_difference(model, model.config) is None
    if is_override:
        expected_shapes = get_param_shapes(build_unsharded_abstract_model(config))
        if differing_shapes := expected_shapes.items() ^ get_param_shapes(model).items():
            path, _ = min(differing_shapes)
            raise MoejaxError(f"the model does not fit the config, at {path}")
        return
    raise MoejaxError(
        f"the saved model would differ from the one in memory: {difference}. Make the modules and "
        "model.config agree, or pass config= with the values that the modules have."
    )


def _find_first_difference(model: LanguageModel, config: Config) -> str | None:
    stored_config = parse_config(config.to_dict())  # config.json cannot express every Config
    rebuilt_model = abstract_model(stored_config, mesh=model.mesh, dtype=model.context.dtype)
    return next(_compare_nodes("model", model, rebuilt_model), None)


def _compare_nodes(path: str, actual: Any, expected: Any) -> Iterator[str]:
    """Yields a description of each difference at or below the attribute `path`."""
    if isinstance(actual, nnx.Variable) and isinstance(expected, nnx.Variable):
        if actual.get_value().shape != expected.get_value().shape:
            yield _format_difference(path, actual, expected)
    elif isinstance(actual, nnx.List) and isinstance(expected, nnx.List):
        if len(actual) != len(expected):
            yield f"{path} has {len(actual)} modules, and the config gives {len(expected)}"
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=False)):
            yield from _compare_nodes(f"{path}[{index}]", actual_item, expected_item)
    elif isinstance(actual, nnx.Module) and type(actual) is type(expected):
        yield from _compare_modules(path, actual, expected)
    elif isinstance(expected, nnx.Module | nnx.Variable) or not _are_values_equal(actual, expected):
        yield _format_difference(path, actual, expected)


def _compare_modules(path: str, actual: nnx.Module, expected: nnx.Module) -> Iterator[str]:
    actual_attributes = _get_attributes(actual)
    expected_attributes = _get_attributes(expected)
    for name, expected_value in expected_attributes.items():
        yield from _compare_nodes(f"{path}.{name}", actual_attributes.get(name), expected_value)
    for name, actual_value in actual_attributes.items():
        # A new attribute that no code reads, such as a label, changes no result.
        if name not in expected_attributes and hasattr(type(expected), name):
            yield from _compare_nodes(f"{path}.{name}", actual_value, getattr(expected, name))


def _get_attributes(module: nnx.Module) -> Mapping[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _UNCOMPARED_ATTRIBUTES and not name.startswith(_FLAX_ATTRIBUTE_PREFIX)
    }


def _are_values_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, nnx.Variable) or getattr(actual, "shape", None):
        return False  # `==` would compare the elements
    return bool(actual == expected)


def _format_difference(path: str, actual: Any, expected: Any) -> str:
    return f"{path} is {_format_value(actual)}, and the config gives {_format_value(expected)}"


def _format_value(value: Any) -> str:
    if isinstance(value, nnx.Variable):
        return f"a parameter of shape {list(value.get_value().shape)}"
    if isinstance(value, nnx.Module):
        return f"a module of type {type(value).__name__}"
    return f"{value!r:.200}"
