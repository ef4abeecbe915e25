"""Checks that all processes of a mesh load the same model."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import xxhash
from flax import nnx
from jax.sharding import AbstractMesh

from moejax.errors import DistributedError, MoejaxError
from moejax.files import hub
from moejax.files.source import resolve_source
from moejax.models.base import LanguageModel
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.parallel.distributed import (
    all_gather_object,
    assert_equal_across_processes,
    propagate_errors,
)
from moejax.parallel.sharding import is_tracing
from moejax.utils.pytree import get_variables

_MAX_COMPARED_BYTES = 1 << 20  # of one array; norms, routers and LoRA factors are smaller


def reject_abstract_mesh(mesh: Any) -> None:
    if isinstance(mesh, AbstractMesh):
        raise MoejaxError("an AbstractMesh has no devices to hold weights: use abstract_model")


@contextlib.contextmanager
def synchronize_load(mesh: Any, sources: Sequence[Any] = (), **options: Any) -> Iterator[None]:
    """Checks that all processes load with the same arguments, and raises any error in all of them.

    Args:
        mesh: The `mesh` argument of the load.
        sources: Arguments that may name a Hub repository, whose revisions must be equal.
        **options: Arguments that must be equal in all processes.
    """
    warn_if_accelerator_unused()
    with propagate_errors(mesh):
        assert_equal_across_processes(mesh, mesh=mesh, **options)
        assert_same_revisions(mesh, *sources)
        yield


def assert_same_model(mesh: Any, model: LanguageModel) -> None:
    """Raises in every process if two of them loaded different configs, dtypes or values."""
    assert_equal_across_processes(mesh, config=model.config, dtype=model.context.dtype)
    assert_same_replicas(mesh, model)


def assert_same_revisions(mesh: Any, *sources: Any) -> None:
    """Raises in every process if two of them use different revisions of a Hub repository.

    It compares `sources`, before their weights are downloaded, and every repository that was
    opened earlier, such as a tokenizer's.
    """
    if jax.process_count() == 1:
        return
    for source in sources:
        if isinstance(source, str | os.PathLike):
            resolve_source(source)
    first_revisions: dict[str, str] = {}
    for revisions in all_gather_object(hub.get_resolved_revisions(), mesh):
        for repository, revision in revisions.items():
            first_revision = first_revisions.setdefault(repository, revision)
            if revision != first_revision:
                raise DistributedError(
                    f"processes have different revisions of {repository}, {first_revision:.12} and "
                    f"{revision:.12}: run again with access to the Hub on every host"
                )


def assert_same_replicas(mesh: Any, module: nnx.Module) -> None:
    """Raises in every process if two of them loaded different values into a replicated array.

    Each process reads its own copy of a checkpoint, and copies on local disks may differ.
    """
    if jax.process_count() == 1 or is_tracing():
        return
    digests = {}
    for path, variable in get_variables(module).items():
        array = variable.get_value()
        is_replicated = isinstance(array, jax.Array) and array.is_fully_replicated
        if is_replicated and array.nbytes <= _MAX_COMPARED_BYTES:
            digests[path] = xxhash.xxh3_64_hexdigest(np.asarray(array).tobytes())
    first_digests, *other_digests = all_gather_object(digests, mesh)
    for digests in other_digests:
        if differing_items := first_digests.items() ^ digests.items():
            path, _ = min(differing_items)
            raise DistributedError(
                f"processes loaded different values of {path}: every process of a job needs the "
                "same checkpoint and adapter"
            )
