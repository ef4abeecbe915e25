"""Computes what a quantization recipe would do to each tensor, from a checkpoint's headers."""

import collections
import math
from typing import Any

from moejax.checkpoint.tensor import get_first_tensor
from moejax.files.hub import HubPath
from moejax.files.paths import StoragePath
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.quant.recipe import Recipe, Rule
from moejax.quant.tensor import QuantizedTensor
from moejax.tools.inventory import get_dtype_name
from moejax.utils.indexing import Shape
from moejax.utils.memory import count_bytes

_GIB = 2**30


def plan_quantization(checkpoint: ModelCheckpoint, recipe: Recipe) -> dict[str, Any]:
    """Returns the report that `moejax quantize --dry-run --json` prints.

    Its keys, including the redundant ones, match the plan files of other quantization tools.
    """
    rules = checkpoint.select_rules(recipe)
    # Tensors that are not parameters, such as optimizer state, are not written.
    written_names = (
        checkpoint.param_paths if checkpoint.is_supported else checkpoint.retained_weights
    )
    manifest = {}
    for name, weight in sorted((checkpoint.retained_weights | checkpoint.dropped_weights).items()):
        source_bytes = count_bytes(weight)
        entry = {
            "dtype": get_dtype_name(weight),
            "shape": list(weight.shape),
            "source_bytes": source_bytes,
            "shard": get_first_tensor(weight).file_name,
        }
        if name not in written_names:
            reason = "drop-prefix" if recipe.drops_weight(name) else "not-the-model"
            entry |= {"action": "drop", "rule": reason, "output_bytes": 0}
        elif name in rules:
            matrix_shape = checkpoint.quantization_candidates[name].matrix_shape
            entry |= _describe_quantization(rules[name], weight.shape, matrix_shape)
        else:
            entry |= {"action": "preserve", "rule": "preserve", "output_bytes": source_bytes}
        manifest[name] = dict(sorted(entry.items()))
    summary = _summarize_manifest(manifest)
    summary |= _describe_budget(recipe, summary["output_bytes"])
    summary |= _describe_checkpoint_source(recipe, checkpoint.reader.directory)
    return {
        "manifest": manifest,
        "recipe": recipe.definition,
        "summary": dict(sorted(summary.items())),
    }


def _describe_quantization(rule: Rule, shape: Shape, matrix_shape: Shape) -> dict[str, Any]:
    scheme = rule.scheme
    spec = QuantizedTensor.make_abstract_tensor(matrix_shape, scheme)
    column_count = math.prod(shape[1:])
    components = {"weight": spec.codes, "scales": spec.scales, "biases": spec.biases, "total": spec}
    return {
        "action": "quantize",
        "rule": rule.name,
        "mode": scheme.mode,
        "bits": scheme.bits,
        "group_size": scheme.group,
        "group": scheme.group,
        "symmetric": scheme.symmetric,
        "cols": column_count,
        "n_groups": scheme.count_groups(column_count),
        "components": {name: count_bytes(part) for name, part in components.items()},
        "output_bytes": count_bytes(spec),
    }


def _summarize_manifest(manifest: dict[str, dict]) -> dict[str, Any]:
    """Returns the totals of `manifest`, overall and by rule."""
    totals = collections.Counter(
        source_bytes=0,
        output_bytes=0,
        dropped_bytes=0,
        dropped_parameters=0,
        output_logical_parameters=0,
    )
    totals_by_rule: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for entry in manifest.values():
        sizes = {key: entry[key] for key in ("source_bytes", "output_bytes")}
        parameter_count = math.prod(entry["shape"])
        totals.update(sizes, tensor_count=1, source_parameters=parameter_count)
        if entry["action"] == "drop":
            totals.update(dropped_bytes=entry["source_bytes"], dropped_parameters=parameter_count)
        else:
            totals.update(output_logical_parameters=parameter_count)
            totals_by_rule[entry["rule"]].update(sizes, tensor_count=1)
    return {
        **totals,
        "output_gib": totals["output_bytes"] / _GIB,
        "rule_summary": {name: dict(sums) for name, sums in sorted(totals_by_rule.items())},
    }


def _describe_budget(recipe: Recipe, output_bytes: int) -> dict[str, Any]:
    budget_bytes = recipe.definition.get("memory_budget_bytes")
    floor_bytes = recipe.definition.get("runtime_reserve_floor_bytes")
    reserve_bytes = budget_bytes - output_bytes if budget_bytes else None
    return {
        "memory_budget_bytes": budget_bytes,
        "memory_budget_gib": budget_bytes and budget_bytes / _GIB,
        "runtime_reserve_bytes": reserve_bytes,
        "runtime_reserve_gib": reserve_bytes and reserve_bytes / _GIB,
        "runtime_reserve_floor_bytes": floor_bytes,
        "fits_static_budget": None if reserve_bytes is None else reserve_bytes >= 0,
        "meets_reserve_floor": None
        if reserve_bytes is None
        else reserve_bytes >= (floor_bytes or 0),
    }


def _describe_checkpoint_source(recipe: Recipe, directory: StoragePath) -> dict[str, Any]:
    """Names the recipe, the repository that it was written for, and the one that was read."""
    source_repo = recipe.definition.get("source_repo")
    source_revision = recipe.definition.get("source_revision")
    return {
        "recipe": recipe.definition.get("name"),
        "source_repo": source_repo,
        "source_revision": source_revision,
        "header_repo": directory.repository if isinstance(directory, HubPath) else source_repo,
        "header_revision": directory.revision
        if isinstance(directory, HubPath)
        else source_revision,
    }
