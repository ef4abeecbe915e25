"""Maps a checkpoint's weights to a model's parameters, using only their names and shapes."""

import collections
import dataclasses
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.errors import MoejaxError
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape, get_index_shape

FLOAT_DTYPES = ("bfloat16", "float32", "float16")

_OPTIMIZER_PREFIX = re.compile(r"(^|/)(tx|mu|nu|ema\w*|opt\w*)/")
_LAYER_PATH = re.compile(r"(?P<root>\w+)/layers/(?P<index>\d+)/(?P<path>.*)")
_EXPERT_NAME = re.compile(r"(?P<prefix>.*\.experts)\.(?P<index>0|[1-9]\d{0,8})(?P<suffix>\..*)")
_MAX_NAMES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class StoredWeightSpec:
    """How one parameter is stored. Parameters with the same name are fused along their outputs.

    Attributes:
        name: The name of the stored tensor.
        transposed: Whether it is stored as `[..., out, in]`. By default only kernels are.
        interleaved: Whether fused parameters alternate by output, instead of being concatenated.
        rope_interleaved: Whether RoPE rotates adjacent pairs of each head's outputs. The model
            expects the two halves of a head to be paired, so loading permutes the outputs.
        order: The position among fused parameters. `WeightMap` sets it from its table's order.
    """

    name: str
    transposed: bool | None = None
    interleaved: bool = False
    rope_interleaved: bool = False
    order: int = 0


@dataclasses.dataclass(frozen=True)
class WeightMap:
    """One library's tensor names. A name defaults to the parameter's path, with dots for slashes.

    Attributes:
        table: The names that differ from the default. A key is the path of a parameter or of its
            module, without the prefix `model/layers/N/`.
        layers: The stored name of the list of layers, if it differs from `model.layers`.
        parts: The weight maps of other top-level modules, such as a vision encoder.
    """

    table: Mapping[str, str | StoredWeightSpec] = dataclasses.field(default_factory=dict)
    layers: str | None = None
    parts: Mapping[str, WeightMap] = dataclasses.field(default_factory=dict)

    def get_stored_spec(self, path: str, shape: Shape) -> StoredWeightSpec:
        """Returns how the parameter at `path` is stored, with its full name and no defaults."""
        root = path.partition("/")[0]
        if root in self.parts:
            return self.parts[root].get_stored_spec(path, shape)
        prefix = ""
        if layer_match := _LAYER_PATH.fullmatch(path):
            layers_name = self.layers or f"{layer_match['root']}.layers"
            prefix = f"{layers_name}.{layer_match['index']}."
            path = layer_match["path"]
        module_path, _, param_name = path.rpartition("/")
        if path in self.table:
            key = path
            suffix = ""
        else:
            key = module_path
            suffix = ".weight" if is_weight(param_name) else f".{param_name}"

        spec = self.table.get(key, module_path.replace("/", "."))
        if isinstance(spec, str):
            spec = StoredWeightSpec(spec)
        is_kernel = param_name == "kernel" and len(shape) > 1
        return dataclasses.replace(
            spec,
            name=prefix + spec.name + suffix,
            transposed=is_kernel if spec.transposed is None else spec.transposed,
            order=list(self.table).index(key) if key in self.table else 0,
        )

    def group_paths_by_stored_name(
        self, shapes: Mapping[str, Shape]
    ) -> dict[str, dict[str, StoredWeightSpec]]:
        """Returns, for each stored name, the specs of its parameters by path, in fusion order."""
        groups: dict[str, dict[str, StoredWeightSpec]] = collections.defaultdict(dict)
        for path, shape in shapes.items():
            spec = self.get_stored_spec(path, shape)
            groups[spec.name][path] = spec
        return {
            name: dict(sorted(specs.items(), key=lambda item: item[1].order))
            for name, specs in groups.items()
        }


class WeightMatch(NamedTuple):
    """The result of `match_weights`.

    Attributes:
        weights: The lazy weight of each parameter by path, in the layout of that parameter.
        paths: The paths of the parameters in each stored weight, by stored name.
    """

    weights: dict[str, Weight]
    paths: dict[str, list[str]]


def has_output_major_layout(path: str) -> bool:
    """Returns whether the parameter's first axis is its outputs. A kernel's last axis is.

    That holds for convolution filters, and for an embedding, which may be tied to the LM head.
    """
    return path.endswith(("embedding", "filters"))


def is_weight(path: str) -> bool:
    """Returns whether PyTorch would name the parameter `weight`."""
    return path.endswith("kernel") or has_output_major_layout(path)


def match_weights(
    weights: Mapping[str, Weight],
    shapes: Mapping[str, Shape],
    weight_maps: Iterable[WeightMap],
    head_dim: int,
) -> WeightMatch:
    """Assigns the stored weights to a model's parameters.

    Args:
        weights: The stored weights by name.
        shapes: The shape of each parameter by path.
        weight_maps: The candidate naming schemes, of which the best match is used. None is needed
            if the stored names are the parameter paths under a common prefix.
        head_dim: The size of an attention head.

    Raises:
        MoejaxError: If a weight is missing, has the wrong shape or dtype, or is unused. Only
            tensors outside the model's prefix, such as optimizer state, may be unused.
    """
    prefix = _find_path_prefix(weights, shapes)
    if prefix is None:
        candidates = [weight_map.group_paths_by_stored_name(shapes) for weight_map in weight_maps]
    else:
        candidates = [{prefix + path: {path: StoredWeightSpec(prefix + path)} for path in shapes}]
        roots = (prefix or "/", *{f"{prefix}{path.partition('/')[0]}/" for path in shapes})
        weights = {name: weight for name, weight in weights.items() if name.startswith(roots)}

    def score_name_table(specs_by_name: Mapping[str, Collection[str]]) -> tuple[int, int]:
        # Some files swap the names of two layers, which only the shapes of their biases reveal.
        common_names = specs_by_name.keys() & weights.keys()
        matching_vector_count = sum(
            weights[name].shape == shapes[min(specs_by_name[name])]
            for name in common_names
            if len(weights[name].shape) == 1
        )
        return len(common_names), matching_vector_count

    specs_by_name = max(candidates, key=score_name_table)
    _check_same_names(weights.keys(), specs_by_name.keys())
    weights_by_path: dict[str, Weight] = {}
    for name, specs in specs_by_name.items():
        weights_by_path |= _split_fused_weight(name, weights[name], specs, shapes, head_dim)
    return WeightMatch(
        weights={path: weights_by_path[path] for path in shapes},
        paths={name: list(specs) for name, specs in specs_by_name.items()},
    )


def format_tensor_names(adjective: str, names: Collection[str]) -> str:
    """Summarizes `names`, as in `5 missing tensors (a, b, c, ...)`."""
    shown_names = sorted(names)[:_MAX_NAMES_SHOWN]
    if len(names) > _MAX_NAMES_SHOWN:
        shown_names.append("...")
    noun = "tensors" if len(names) > 1 else "tensor"
    return f"{len(names)} {adjective} {noun} ({', '.join(shown_names)})"


def _check_same_names(stored_names: Collection[str], expected_names: Collection[str]) -> None:
    differences = {
        "missing": set(expected_names).difference(stored_names),
        "extra": set(stored_names).difference(expected_names),
    }
    summaries = [format_tensor_names(label, names) for label, names in differences.items() if names]
    if summaries:
        raise MoejaxError(f"the checkpoint does not match its config: {'; '.join(summaries)}")


def _find_path_prefix(names: Collection[str], paths: Collection[str]) -> str | None:
    """Returns the prefix under which most `paths` are stored, or None if no name ends in one."""
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        for start in (0, *(slash.end() for slash in re.finditer("/", name))):
            if name[start:] in paths and not _OPTIMIZER_PREFIX.search(name[:start]):
                counts[name[:start]] += 1
    prefixes = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(prefixes) > 1:
        raise MoejaxError(f"the checkpoint contains several models, under {' and '.join(prefixes)}")
    return prefixes[0] if prefixes else None


def _split_fused_weight(
    name: str,
    weight: Weight,
    specs: Mapping[str, StoredWeightSpec],
    shapes: Mapping[str, Shape],
    head_dim: int,
) -> dict[str, Weight]:
    """Returns a view of the stored `weight` for each parameter in `specs`, by path."""
    first_path, spec = next(iter(specs.items()))
    fused_shape = (*shapes[first_path][:-1], sum(shapes[path][-1] for path in specs))
    weight = _convert_to_param_layout(
        name, weight, spec, fused_shape, outputs_first=has_output_major_layout(first_path)
    )
    if spec.rope_interleaved:
        weight = _map_weight_tensors(
            weight, lambda part: _deinterleave_heads(part, head_dim), fused_shape
        )
    if len(specs) == 1:
        return {first_path: weight}

    views = {}
    start = 0
    for position, path in enumerate(specs):
        stop = start + shapes[path][-1]
        outputs = slice(position, None, len(specs)) if spec.interleaved else slice(start, stop)
        select_outputs = operator.methodcaller("select_region", (..., outputs))
        views[path] = _map_weight_tensors(weight, select_outputs, shapes[path])
        start = stop
    return views


def _map_weight_tensors(
    weight: Weight, transform: Callable[[LazyTensor], LazyTensor], shape: Shape
) -> Weight:
    """Applies `transform` to `weight` or to each of its parts, all of which have outputs last."""
    if isinstance(weight, QuantizedTensor):
        return weight.map_parts(lambda _, part: transform(part), shape=shape)
    return transform(weight)


def _convert_to_param_layout(
    name: str, weight: Weight, spec: StoredWeightSpec, shape: Shape, *, outputs_first: bool
) -> Weight:
    """Returns a view of `weight` with `shape`, or raises if it is not stored as `spec` implies."""
    transposed_shape = (*shape[:-2], *reversed(shape[-2:]))
    if isinstance(weight, QuantizedTensor):
        converted = dataclasses.replace(weight, shape=shape, transposed=outputs_first)
        if len(shape) > 1 and weight.scales.shape == converted.get_part_shape(
            "scales", converted.matrix_shape
        ):
            return converted
        expected_shape = transposed_shape if weight.transposed and not outputs_first else shape
    else:
        if weight.dtype.name not in FLOAT_DTYPES:
            raise MoejaxError(
                f"{name} has dtype {weight.dtype}; accepted: {', '.join(FLOAT_DTYPES)}"
            )
        expected_shape = transposed_shape if spec.transposed else shape
        if weight.shape == expected_shape:
            return weight.mT if spec.transposed else weight
    raise MoejaxError(
        f"{name} has shape {list(weight.shape)}, but the config implies {list(expected_shape)}"
    )


def _deinterleave_heads(tensor: LazyTensor, head_dim: int) -> LazyTensor:
    """Permutes each head's outputs so that the even positions precede the odd ones."""

    def compute_values(index: Index) -> np.ndarray:
        values = tensor.read_slice(index)
        return values.reshape(*values.shape[:-1], -1, head_dim // 2, 2).mT.reshape(values.shape)

    chunk_shape = (*tensor.shape[:-1], head_dim)
    return tensor.derive_tensor(tensor.shape, tensor.dtype, compute_values, lambda: chunk_shape)


def stack_experts(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Replaces the weights that are stored per expert with lazy stacks, as a model stores them.

    The stack of `mlp.experts.0.up_proj.weight` is named `mlp.experts.up_proj.weight`.

    Raises:
        MoejaxError: If an expert is missing, or differs from the others in shape or dtype.
    """
    stacked_weights: dict[str, Weight] = {}
    expert_groups: dict[tuple[str, str], dict[int, Weight]] = collections.defaultdict(dict)
    for name, weight in weights.items():
        if match := _EXPERT_NAME.fullmatch(name):
            expert_groups[match["prefix"], match["suffix"]][int(match["index"])] = weight
        else:
            stacked_weights[name] = weight

    for (prefix, suffix), weights_by_index in expert_groups.items():
        experts = []
        for expert_index in range(len(weights_by_index)):
            name = f"{prefix}.{expert_index}{suffix}"
            if expert_index not in weights_by_index:
                raise MoejaxError(f"the checkpoint has a missing tensor ({name})")
            experts.append(weights_by_index[expert_index])
            if _get_tensor_signature(experts[-1]) != _get_tensor_signature(experts[0]):
                raise MoejaxError(f"{name} differs from expert 0 in shape or dtype")
        if prefix + suffix in stacked_weights:
            raise MoejaxError(f"the checkpoint has {prefix}{suffix} both stacked and per expert")
        stack = jax.tree.map(lambda *tensors: _stack_tensors(tensors), *experts)
        if isinstance(stack, QuantizedTensor):
            stack = dataclasses.replace(stack, shape=(len(experts), *experts[0].shape))
        stacked_weights[prefix + suffix] = stack
    return stacked_weights


def _get_tensor_signature(weight: Weight) -> tuple:
    """Returns the tree structure of `weight`, and the shape and dtype of each part."""
    parts, structure = jax.tree.flatten(weight)
    return structure, [(part.shape, part.dtype) for part in parts]


def _stack_tensors(tensors: Sequence[LazyTensor]) -> LazyTensor:
    first = tensors[0]

    def read_experts(index: Index) -> np.ndarray:
        output = np.empty(get_index_shape(index), first.dtype)
        for tensor, expert_output in zip(tensors[index[0]], output, strict=True):
            tensor.fill_buffer(index[1:], expert_output)
        return output

    shape = (len(tensors), *first.shape)
    stack = first.derive_tensor(
        shape, first.dtype, read_experts, lambda: (1, *first.get_chunk_shape())
    )
    return dataclasses.replace(stack, name=_EXPERT_NAME.sub(r"\g<prefix>.*\g<suffix>", first.name))
