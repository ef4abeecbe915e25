"""Adds LoRA factors to a model's projections."""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moejax.errors import MoejaxError
from moejax.layers.lora import Lora
from moejax.models.base import LanguageModel, validate_model
from moejax.utils.indexing import Shape
from moejax.utils.pytree import get_modules, get_variables
from moejax.utils.validation import validate_integer, validate_positive

# The modules of a decoder layer that each target name selects. Those of one name share factor A.
PROJECTIONS = {
    "q_proj": ["self_attn/q_proj"],
    "k_proj": ["self_attn/k_proj"],
    "v_proj": ["self_attn/v_proj"],
    "o_proj": ["self_attn/o_proj"],
    "router": ["mlp/router"],
    "gate_up_proj": ["mlp/experts/gate_proj", "mlp/experts/up_proj"],
    "down_proj": ["mlp/experts/down_proj"],
    "mlp.gate_proj": ["mlp/gate_proj"],
    "mlp.up_proj": ["mlp/up_proj"],
    "mlp.down_proj": ["mlp/down_proj"],
    "mlp.fc1": ["mlp/fc1"],
    "mlp.fc2": ["mlp/fc2"],
}
_TARGET_GROUPS = {
    "attention": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "experts": ["gate_up_proj", "down_proj"],
    "mlp": ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "mlp.fc1", "mlp.fc2"],
}
_MAX_RANK = 4096


class LoraTarget(NamedTuple):
    """One entry of `PROJECTIONS` in one decoder layer."""

    layer_index: int
    name: str

    @property
    def paths(self) -> list[str]:
        """The paths of its modules. The first one holds factor A."""
        return [f"model/layers/{self.layer_index}/{path}" for path in PROJECTIONS[self.name]]


def add_lora(
    model: LanguageModel,
    targets: str | Iterable[str] | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    seed: int = 0,
) -> None:
    """Adds a LoRA adapter to a model, in place. Factor B is zero, so the outputs do not change.

    Args:
        model: The model, which may be quantized or abstract.
        targets: A list or a comma-separated string of `"attention"`, `"router"`, `"experts"`,
            `"mlp"` (the dense layers), and single projections such as `"q_proj"`. The default is
            attention and experts, or attention and MLPs in a dense model.
        rank: The rank of the factors, from 1 to 4096.
        alpha: The update is scaled by `alpha / rank`. The default is `2 * rank`.
        seed: A non-negative integer that seeds factor A.

    Raises:
        MoejaxError: If an argument is invalid, a target matches no projection, or the model already
            has an adapter.
    """
    validate_model(model, allow_abstract=True)
    if targets is None:
        targets = ["attention", "experts" if model.model.moe_layers else "mlp"]
    available_targets = list_lora_targets(model)
    names = _parse_target_names(targets, {target.name for target in available_targets})
    seed = validate_integer("seed", seed, minimum=0)
    rank, alpha = validate_rank_and_alpha(rank, alpha)

    selected_targets = [target for target in available_targets if target.name in names]
    attach_abstract_factors(model, selected_targets, rank, alpha)
    if model.is_abstract:
        return
    for path, factor in get_lora_params(model).items():
        spec = factor.get_value()
        values = _initialize_factor(path, spec.shape, seed)
        array = jax.make_array_from_callback(spec.shape, spec.sharding, values.__getitem__)
        factor.set_value(array)


def attach_abstract_factors(
    model: LanguageModel, targets: Iterable[LoraTarget], rank: int, alpha: float
) -> None:
    """Gives each module of `targets` LoRA factors that have no values yet."""
    if get_lora_params(model):
        raise MoejaxError("the model has an adapter already: merge it, or load the model again")
    modules = get_modules(model)
    for target in targets:
        for index, path in enumerate(target.paths):
            kernel = modules[path].kernel
            modules[path].lora = Lora(
                kernel.get_value().shape,
                kernel.axes,
                model.context,
                rank=rank,
                scale=alpha / rank,
                shares_a=index > 0,
            )


def validate_rank_and_alpha(rank: Any, alpha: Any) -> tuple[int, float]:
    """Returns `rank` and `alpha`, whose default is twice the rank, or raises `MoejaxError`."""
    rank = validate_integer("rank", rank, minimum=1, maximum=_MAX_RANK)
    if alpha is None:
        return rank, 2 * rank
    return rank, validate_positive("alpha", alpha)


def list_lora_targets(model: LanguageModel) -> list[LoraTarget]:
    """Returns every target that `model` has, whether or not it has factors."""
    modules = get_modules(model)
    targets = (
        LoraTarget(layer_index, name)
        for layer_index in range(len(model.model.layers))
        for name in PROJECTIONS
    )
    return [target for target in targets if target.paths[0] in modules]


def get_lora_params(model: LanguageModel) -> dict[str, nnx.Variable]:
    """Returns the model's LoRA factors, by path."""
    return {
        path: variable
        for path, variable in get_variables(model).items()
        if isinstance(variable, nnx.LoRAParam)
    }


def iter_lora_modules(model: LanguageModel) -> Iterator[tuple[Any, nnx.Variable]]:
    """Yields each projection module that has factors, with the factor A that it uses."""
    modules = get_modules(model)
    for target in list_lora_targets(model):
        first_module = modules[target.paths[0]]
        for path in target.paths:
            if modules[path].lora:
                yield modules[path], first_module.lora.a


def _initialize_factor(path: str, shape: Shape, seed: int) -> np.ndarray:
    """Returns zeros for factor B, and Kaiming-uniform values for factor A, as PEFT does."""
    if path.endswith("/b"):
        return np.zeros(shape, np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(path.encode())])
    return (2 * generator.random(shape, np.float32) - 1) / math.sqrt(shape[-2])


def _parse_target_names(targets: str | Iterable[str], available_names: Collection[str]) -> set[str]:
    """Expands the `targets` argument of `add_lora` to keys of `PROJECTIONS`."""
    requested: list[Any]  # the caller's values, which are validated below
    if isinstance(targets, str):
        requested = targets.split(",")
    elif np.iterable(targets):
        requested = list(targets) or [""]
    else:
        requested = [targets]

    all_groups = _TARGET_GROUPS | {name: [name] for name in PROJECTIONS}
    groups = {
        group: names
        for group, names in all_groups.items()
        if any(name in available_names for name in names)
    }
    selected_names = set()
    for target in requested:
        if not isinstance(target, str) or target.strip() not in groups:
            raise MoejaxError(f"the target {target!r} matches nothing: use {', '.join(groups)}")
        selected_names.update(groups[target.strip()])
    return selected_names
