"""Device meshes, and the table that maps a model's logical axes onto mesh axes."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from moejax.errors import MoejaxError

MESH_AXES = ("data", "expert", "tensor")
_AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)

# Each logical axis is sharded over the first candidate whose size divides it. The empty candidate
# replicates. Dense layers are also sharded over the expert axis, whose devices would otherwise
# repeat the same computation.
RULES: dict[str, Sequence[tuple[str, ...]]] = {
    "experts": [("expert",)],
    "intermediate": [("tensor",)],
    "mlp": [("tensor", "expert"), ("tensor",)],  # the intermediate size of dense layers
    "heads": [("tensor", "expert"), ("tensor",)],
    "kv_heads": [("tensor", "expert"), ("tensor",), ()],
    "vocabulary": [("tensor", "expert"), ("tensor",), ()],
}

# The logical axis of each dimension of an array, or None for a replicated dimension.
Axes = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """A mesh, and the mapping of one model's logical axes onto it.

    Attributes:
        mesh: A `Mesh`, or an `AbstractMesh` for tracing and lowering without the devices.
        axis_mapping: Pairs of a logical axis and the mesh axes, of size above 1, that shard it.
    """

    mesh: Any
    axis_mapping: tuple[tuple[str, tuple[str, ...]], ...]

    @property
    def is_cpu(self) -> bool:
        """Whether the mesh consists of CPU devices, which share the memory of their process."""
        return isinstance(self.mesh, Mesh) and self.mesh.devices.flat[0].platform == "cpu"

    def get_mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        """Returns the mesh axes over which the logical `axis` is sharded."""
        return () if axis is None else dict(self.axis_mapping)[axis]

    def get_shard_count(self, axis: str | None) -> int:
        return math.prod(self.mesh.shape[name] for name in self.get_mesh_axes(axis))

    def get_spec(self, *axes: str | None) -> PartitionSpec:
        """Returns the `PartitionSpec` of an array whose dimensions have the logical `axes`."""
        return PartitionSpec(*(self.get_mesh_axes(axis) or None for axis in axes))

    def get_sharding(self, *axes: str | None) -> NamedSharding:
        """Returns the sharding of an array whose dimensions have the logical `axes`."""
        return NamedSharding(self.mesh, self.get_spec(*axes))

    def get_batch_axis(self, batch_size: int) -> str | None:
        """Returns "batch" if the data axis divides `batch_size`, or None to replicate the batch."""
        return "batch" if batch_size % self.get_shard_count("batch") == 0 else None

    def shard_map(self, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Wraps `function` so that it runs on each device's shards.

        Kernels need this, because XLA cannot partition them and would all-gather their operands.
        """
        if self.mesh.size == 1:
            return function
        mapped_function = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return self.use_mesh()(mapped_function)

    @contextlib.contextmanager
    def use_mesh(self) -> Iterator[None]:
        """Overrides the current mesh with this one, if the caller has set a current mesh."""
        with contextlib.ExitStack() as stack:
            if not jax.sharding.get_abstract_mesh().empty:
                if is_tracing():
                    stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
                else:
                    stack.enter_context(jax.set_mesh(self.mesh))
            yield

    def axis_index(self, axis: str | None) -> jax.Array | int:
        """Returns this device's shard index along the logical `axis`, inside `shard_map`."""
        mesh_axes = self.get_mesh_axes(axis)
        return jax.lax.axis_index(mesh_axes) if mesh_axes else 0

    def psum(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Sums `x` over the shards of the logical `axes`, inside `shard_map`."""
        mesh_axes = tuple(name for axis in axes for name in self.get_mesh_axes(axis))
        return jax.lax.psum(x, mesh_axes) if mesh_axes else x


def is_tracing() -> bool:
    """Returns whether the caller runs under a JAX transformation that stages its operations."""
    return isinstance(jax.device_put(0), jax.core.Tracer)


def resolve_mesh_layout(
    mesh: Mesh | AbstractMesh | str | None, axis_sizes: Mapping[str, int]
) -> MeshLayout:
    """Maps a model's logical axes onto a mesh, according to `RULES`.

    Args:
        mesh: A mesh, a string such as "expert=4,tensor=2", or None for the default mesh over all
            devices.
        axis_sizes: The size of each logical axis of the model.

    Raises:
        MoejaxError: If the mesh is invalid, or its axes do not divide those of the model.
    """
    if mesh is None:
        mesh = _create_mesh(get_default_mesh_shape(jax.device_count(), axis_sizes))
    elif isinstance(mesh, str):
        mesh = _create_mesh(_parse_mesh_shape(mesh))
    else:
        mesh = _add_missing_axes(mesh)

    axis_mapping = {"batch": ("data",)} | {
        axis: _select_mesh_axes(mesh, axis, axis_sizes) for axis in axis_sizes
    }
    return MeshLayout(
        mesh,
        tuple(
            (axis, tuple(name for name in mesh_axes if mesh.shape[name] > 1))
            for axis, mesh_axes in axis_mapping.items()
        ),
    )


def _select_mesh_axes(
    mesh: Mesh | AbstractMesh, axis: str, axis_sizes: Mapping[str, int]
) -> tuple[str, ...]:
    size = axis_sizes[axis]
    for mesh_axes in RULES[axis]:
        if size % math.prod(mesh.shape[name] for name in mesh_axes) == 0:
            return mesh_axes
    (name,) = RULES[axis][-1]
    valid_shape = get_default_mesh_shape(mesh.size, axis_sizes)
    raise MoejaxError(
        f"invalid mesh: {name}={mesh.shape[name]} does not divide the model's {size} "
        f"({axis}); {format_mesh_shape(valid_shape)} would work"
    )


def get_default_mesh_shape(device_count: int, axis_sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the size of each mesh axis for `device_count` devices.

    Expert parallelism has priority, because it leaves each expert's matrices unsharded. Data
    parallelism comes last, because it replicates the weights.
    """
    expert_size = math.gcd(device_count, axis_sizes.get("experts", 1))
    tensor_sharded_sizes = [axis_sizes.get(axis, 0) for axis in ("heads", "intermediate", "mlp")]
    tensor_size = math.gcd(device_count // expert_size, *tensor_sharded_sizes)
    data_size = device_count // (expert_size * tensor_size)
    return {"data": data_size, "expert": expert_size, "tensor": tensor_size}


def make_abstract_mesh(mesh: str | int, axis_sizes: Mapping[str, int]) -> AbstractMesh:
    """Returns the mesh that a string describes, or the default mesh for a device count."""
    if isinstance(mesh, str):
        shape = _parse_mesh_shape(mesh)
    else:
        shape = get_default_mesh_shape(mesh, axis_sizes)
    return AbstractMesh(tuple(shape.values()), MESH_AXES, _AXIS_TYPES)


def format_mesh_shape(shape: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in shape.items())


def format_devices(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def _parse_mesh_shape(text: str) -> dict[str, int]:
    shape: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,8})\s*", item)
        if not match or match[1] in shape:
            raise MoejaxError(
                f"cannot parse mesh={text!r}: give each axis once, with a positive size, "
                "as in 'expert=4,tensor=2'"
            )
        shape[match[1]] = int(match[2])
    return _complete_mesh_shape(shape)


def _complete_mesh_shape(shape: Mapping[str, int]) -> dict[str, int]:
    """Returns `shape` in the order of `MESH_AXES`, with size 1 for each omitted axis."""
    for name in shape:
        if name not in MESH_AXES:
            raise MoejaxError(f"unknown mesh axis {name!r}: the axes are {', '.join(MESH_AXES)}")
    return {name: shape.get(name, 1) for name in MESH_AXES}


def _create_mesh(shape: Mapping[str, int]) -> Mesh:
    """Creates a mesh of `shape` from the first devices of the default backend."""
    sizes = tuple(shape.values())
    device_count = math.prod(sizes)
    devices = jax.devices()[:device_count]
    if len(devices) < device_count:
        raise MoejaxError(
            f"invalid mesh: {format_mesh_shape(shape)} needs {device_count} devices, "
            f"and JAX has {len(devices)} ({devices[0].platform})"
        )
    idle_process_count = jax.process_count() - len({device.process_index for device in devices})
    if idle_process_count:
        raise MoejaxError(
            f"invalid mesh: {format_mesh_shape(shape)} leaves {idle_process_count} of the "
            f"{jax.process_count()} processes with no device; together they have "
            f"{jax.device_count()}"
        )
    # `jax.make_mesh` rejects devices from several slices, and each GPU host is a slice. Sorting by
    # slice keeps the innermost axis, `tensor`, within a host.
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
        sorted_devices = sorted(devices, key=lambda device: (device.slice_index, device.id))
        return Mesh(np.array(sorted_devices).reshape(sizes), MESH_AXES, _AXIS_TYPES)
    return jax.make_mesh(sizes, MESH_AXES, _AXIS_TYPES, devices=devices)


def _add_missing_axes(mesh: Mesh | AbstractMesh) -> Mesh | AbstractMesh:
    """Appends the missing `MESH_AXES` to a user's mesh with size 1, keeping its device order."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise MoejaxError(f"mesh must be a string or a jax.sharding.Mesh, got {mesh!r}")
    missing_names = [name for name in _complete_mesh_shape(mesh.shape) if name not in mesh.shape]
    names = (*mesh.axis_names, *missing_names)
    sizes = (*mesh.axis_sizes, *[1] * len(missing_names))
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(sizes, names, _AXIS_TYPES, abstract_device=mesh.abstract_device)
    if not mesh.local_devices:
        raise MoejaxError(f"invalid mesh: process {jax.process_index()} has no device in it")
    return Mesh(mesh.devices.reshape(sizes), names, _AXIS_TYPES)
