"""Selects the weights that a recipe quantizes, in a model or in a checkpoint of any family."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moejax.checkpoint.tensor import Weight
from moejax.checkpoint.weight_map import FLOAT_DTYPES, has_output_major_layout, is_weight
from moejax.errors import MoejaxError
from moejax.files.io import read_json
from moejax.files.paths import parse_local_path
from moejax.models.base import LanguageModel
from moejax.quant.recipe import Recipe, Rule
from moejax.quant.tensor import QuantizedTensor, get_matrix_shape
from moejax.utils.indexing import Shape

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None


class QuantizationCandidate(NamedTuple):
    """A stored weight that can be quantized.

    Attributes:
        names: Every name that a rule's pattern is matched against.
        matrix_shape: The shape as `[..., in_features, out_features]`.
    """

    names: tuple[str, ...]
    matrix_shape: Shape


def resolve_recipe(quantize: RecipeSource) -> Recipe | None:
    """Parses the `quantize` argument: a plan, a recipe, its dict, or the path of its JSON file."""
    if quantize is None or isinstance(quantize, Recipe):
        return quantize
    if isinstance(quantize, Mapping):
        return Recipe.from_dict(quantize)
    if not isinstance(quantize, str | os.PathLike):
        raise MoejaxError(f"unknown quantize {quantize!r}: expected mxfp4, a plan or a recipe")
    if isinstance(quantize, str) and not quantize.lower().endswith(".json"):
        return Recipe.from_plan(quantize)
    return Recipe.from_dict(read_json(parse_local_path(quantize)))


def find_model_candidates(
    model: LanguageModel, shapes: Mapping[str, Shape], param_paths: Mapping[str, list[str]]
) -> dict[str, QuantizationCandidate]:
    """Returns the candidates of a supported model, by stored name.

    A rule may refer to a weight by its stored name, its parameter path or its transformers name.

    Args:
        model: The model, which may be abstract.
        shapes: The shape of each parameter, by path.
        param_paths: The paths of the parameters in each stored weight.
    """
    weight_map = model.weight_maps["transformers"]
    candidates = {}
    for stored_name, paths in param_paths.items():
        first_path = paths[0]
        shape = shapes[first_path]
        if not is_weight(first_path) or len(shape) < 2:
            continue
        names = [stored_name, *paths]
        names += [weight_map.get_stored_spec(path, shape).name for path in paths]
        if model.lm_head is None and "embed_tokens" in first_path:
            names.append("lm_head.weight")
        matrix_shape = (*shape[:-1], sum(shapes[path][-1] for path in paths))
        if has_output_major_layout(first_path):
            matrix_shape = get_matrix_shape(matrix_shape, 2)
        candidates[stored_name] = QuantizationCandidate(tuple(names), matrix_shape)
    return candidates


def find_tensor_candidates(weights: Mapping[str, Weight]) -> dict[str, QuantizationCandidate]:
    """Returns the candidates of an unsupported family, inferred from names and shapes."""
    candidates = {}
    for name, weight in weights.items():
        if isinstance(weight, QuantizedTensor):
            candidates[name] = QuantizationCandidate((name,), weight.matrix_shape)
            continue
        shape = weight.shape
        is_float_matrix = len(shape) > 1 and all(shape) and weight.dtype.name in FLOAT_DTYPES
        if not is_float_matrix or re.search("bias|norm", name):
            continue
        if is_output_major_tensor(name, shape):
            # The last axis of a 1D convolution is its small kernel size.
            is_expert_stack = len(shape) == 3 and shape[-1] % 16 == 0
            shape = get_matrix_shape(shape, 3 if is_expert_stack else 2)
        candidates[name] = QuantizationCandidate((name,), shape)
    return candidates


def is_output_major_tensor(name: str, shape: Shape) -> bool:
    """Returns whether a weight has PyTorch's `[out, in]` layout. A Flax kernel is `[in, out]`."""
    return not (name.endswith("kernel") and len(shape) <= 3)


def select_rules(
    recipe: Recipe | None,
    candidates: Mapping[str, QuantizationCandidate],
    weights: Mapping[str, Weight],
) -> dict[str, Rule]:
    """Returns the rule of each candidate to quantize, with its group size fitted to the weight.

    Args:
        recipe: The recipe, or None to quantize nothing.
        candidates: The weights that can be quantized, by stored name.
        weights: The stored weights. One that already has no more bits than its rule is skipped.

    Raises:
        MoejaxError: If a rule matches no candidate.
    """
    if recipe is None:
        return {}
    all_names = [name for candidate in candidates.values() for name in candidate.names]
    for rule in recipe.rules:
        if not any(map(rule.pattern.search, all_names)):
            raise MoejaxError(
                f"the recipe's rule {rule.name!r} matches no weight that can be quantized"
            )

    rules = {}
    for name, candidate in candidates.items():
        matching_rule = recipe.find_rule(candidate.names)
        if matching_rule is None:
            continue
        scheme = matching_rule.scheme
        weight = weights.get(name)
        if isinstance(weight, QuantizedTensor) and weight.scheme.bits <= scheme.bits:
            continue
        fitted_scheme = scheme.fit_group_size(candidate.matrix_shape[-2])
        rules[name] = matching_rule._replace(scheme=fitted_scheme)
    return rules
