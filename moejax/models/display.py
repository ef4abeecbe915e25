"""Formats a model as a table of its module tree, with identical layers listed once."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from moejax.parallel.sharding import format_mesh_shape
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.formatting import format_bytes, format_table
from moejax.utils.memory import count_bytes, count_device_bytes, get_sharding

if TYPE_CHECKING:
    from moejax.models.base import LanguageModel

_Row = tuple[str, ...]
_HEADER = ("", "shape", "dtype", "sharding", "size", "per device")
_INDENT = "  "


def format_model(model: LanguageModel) -> str:
    """Returns the table for `model`. It reads no array values, so `model` may be abstract."""
    # `jax.tree.map` can produce a model whose leaves are not arrays.
    if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(model)):
        return nnx.Module.__repr__(model)
    arrays = [
        node.get_value() for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)
    ]
    num_parameters = sum(math.prod(array.shape) for array in arrays)
    total_size, device_size = _format_sizes(arrays)
    title = (
        f"{type(model).__name__}: {num_parameters:,} parameters in {total_size}, {device_size} on "
        f"each device of {format_mesh_shape(model.mesh.shape)}"
    )
    rows = [_HEADER, *_iter_child_rows(model, indent="")]
    return "\n".join([title, *format_table(rows, left_aligned_count=4)])


def _iter_child_rows(module: nnx.Module, indent: str) -> Iterator[_Row]:
    for name, child in vars(module).items():
        if isinstance(child, nnx.Variable):
            yield indent + name, *_format_array(child.get_value())
        elif isinstance(child, nnx.List | tuple) and all(
            isinstance(item, nnx.Module) for item in child
        ):
            yield from _iter_list_rows(name, child, indent)
        elif isinstance(child, nnx.Module):
            yield from _iter_module_rows(name, child, indent)


def _iter_module_rows(name: str, module: nnx.Module, indent: str) -> Iterator[_Row]:
    """Yields a row for `module` and those of its children, or one row if it has only one child."""
    rows = list(_iter_child_rows(module, indent + _INDENT))
    if len(rows) == 1:
        child_name, *columns = rows[0]
        yield f"{indent}{name}.{child_name.strip()}", *columns
    else:
        yield _build_summary_row(indent + name, module)
        yield from rows


def _iter_list_rows(name: str, modules: nnx.List | tuple, indent: str) -> Iterator[_Row]:
    """Yields the rows of each distinct module in `modules`, under the indices where it occurs."""
    indices_by_rows: dict[tuple[_Row, ...], list[int]] = {}
    for index, module in enumerate(modules):
        rows = tuple(_iter_child_rows(module, indent + _INDENT))
        indices_by_rows.setdefault(rows, []).append(index)
    for rows, indices in indices_by_rows.items():
        label = f"{indent}{name}[{_format_index_ranges(indices)}]"
        yield _build_summary_row(label, modules[indices[0]])
        yield from rows


def _build_summary_row(label: str, module: nnx.Module) -> _Row:
    return label, "", "", "", *_format_sizes(module)


def _format_array(array: Any) -> _Row:
    """Returns the shape, dtype, sharding and size columns of an array or a quantized tensor."""
    dtype = array.scheme if isinstance(array, QuantizedTensor) else array.dtype
    return str(list(array.shape)), str(dtype), _format_sharding(array), *_format_sizes(array)


def _format_sharding(array: Any) -> str:
    """Returns the mesh axes of each array axis, or an empty string if `array` is replicated."""
    is_quantized = isinstance(array, QuantizedTensor)
    sharding = get_sharding(array.codes if is_quantized else array)
    ndim = len(array.shape)
    spec = [*getattr(sharding, "spec", ()), *[None] * ndim][:ndim]
    if not any(spec):
        return ""
    if is_quantized and array.transposed:
        spec.reverse()
    return ", ".join("+".join(axes) if isinstance(axes, tuple) else axes or "-" for axes in spec)


def _format_sizes(tree: Any) -> tuple[str, str]:
    """Returns the total size of the arrays in `tree`, and their size on one device."""
    return format_bytes(count_bytes(tree)), format_bytes(count_device_bytes(tree))


def _format_index_ranges(indices: Sequence[int]) -> str:
    """Returns sorted `indices` with consecutive ones as ranges, such as `0-2, 5`."""
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ", ".join(
        str(start) if start == end else f"{start}-{end}"
        for start, end in zip(starts, ends, strict=True)
    )
