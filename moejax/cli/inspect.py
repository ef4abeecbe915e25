"""`moejax inspect`."""

import collections
import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from moejax.checkpoint.reader import CheckpointReader
from moejax.cli.arguments import select_options
from moejax.cli.checkpoint import open_checkpoint
from moejax.errors import MoejaxError
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.tools.footprint import estimate_footprint
from moejax.tools.inventory import build_inventory, compare_checkpoints, group_tensors_by_pattern
from moejax.utils.formatting import escape_control_characters, format_bytes, format_table

# With any of these options, a model that cannot run is an error. They default to None.
_FOOTPRINT_OPTIONS = ("mesh", "dtype", "quantize", "devices", "device_memory", "context")
_MAX_METADATA_VALUE_LENGTH = 70


def run_command(options: Namespace) -> None:
    if options.values and not options.against:
        raise MoejaxError("--values requires --against")
    checkpoint = open_checkpoint(options)
    if options.against:
        report, lines = _report_differences(checkpoint, options)
    else:
        report, lines = _report_checkpoint(checkpoint, options)
    print(json.dumps(report) if options.json else "\n".join(lines))


def _report_differences(
    checkpoint: ModelCheckpoint, options: Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Returns the differences from `--against`, as a JSON object and as lines of text."""
    if checkpoint.recipe and not checkpoint.recipe.definition.get("drop_prefixes"):
        raise MoejaxError("--quantize has no effect with --against, which compares stored values")
    other = ModelCheckpoint(options.against, options.config)
    report = compare_checkpoints(checkpoint, other, compare_values=options.values)
    return report, list(_format_differences(report))


def _report_checkpoint(
    checkpoint: ModelCheckpoint, options: Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Returns the inventory and the memory footprint, as a JSON object and as lines of text."""
    report: dict[str, Any] = {}
    lines: list[str] = []
    has_only_config = not checkpoint.reader.format and bool(checkpoint.hf_config)
    if not has_only_config:
        report = build_inventory(checkpoint.reader)
        lines = [*_format_inventory(report, checkpoint.reader), ""]
    footprint_options = select_options(options, *_FOOTPRINT_OPTIONS)
    try:
        report["footprint"] = estimate_footprint(
            checkpoint, batch_size=options.batch_size, kernels=options.kernels, **footprint_options
        )
        lines += _format_footprint(report["footprint"])
    except MoejaxError as error:
        if has_only_config or any(footprint_options.values()):
            raise
        report |= {"footprint": None, "cannot_run": str(error)}
        lines.append(f"moejax cannot run it: {escape_control_characters(error)}")
    return report, lines


def _format_inventory(report: dict[str, Any], reader: CheckpointReader) -> Iterator[str]:
    yield escape_control_characters(f"{report['folder']}: {report['format']}")
    if metadata := report.get("metadata"):
        yield ""
        yield from format_table(
            [(key, str(value)[:_MAX_METADATA_VALUE_LENGTH]) for key, value in metadata.items()],
            left_aligned_count=2,
        )
    entries = {entry["name"]: entry for entry in report["tensors"]}
    attributes = {name: (entry["dtype"], entry["shape"]) for name, entry in entries.items()}
    rows: list[tuple] = [("tensor", "type", "shape", "count", "values", "size")]
    for pattern, (dtype, shape), names in group_tensors_by_pattern(attributes):
        value_count = sum(entries[name]["parameters"] for name in names)
        size = format_bytes(sum(map(reader.get_stored_bytes, names)))
        rows.append((pattern, dtype, shape, len(names), f"{value_count:,}", size))
    total_size = format_bytes(report["size_bytes"])
    rows.append(
        ("total", "", "", report["tensor_count"], f"{report['parameter_count']:,}", total_size)
    )
    yield ""
    yield from format_table(rows, left_aligned_count=3)


def _format_differences(report: dict[str, Any]) -> Iterator[str]:
    descriptions = collections.defaultdict(list)
    for side in ("source", "other"):
        for name in report[f"only_in_{side}"]:
            descriptions[name].append(f"only in the {side}")
    for name, (source, other) in [*report["shapes"].items(), *report["dtypes"].items()]:
        descriptions[name].append(f"{source} against {other}")
    for name, difference in report.get("values", {}).items():
        largest = difference["largest"]
        magnitude = "NaN or infinity" if largest is None else f"up to {largest:.3g}"
        descriptions[name].append(f"{difference['count']:,} values differ, by {magnitude}")
    rows = [
        (pattern, "; ".join(texts)) for pattern, texts, _ in group_tensors_by_pattern(descriptions)
    ]
    yield from format_table(rows, left_aligned_count=2)
    compared = "names, shapes, types or values" if "values" in report else "names, shapes or types"
    yield f"{len(descriptions) or 'No'} tensors differ in {compared}."


def _format_footprint(report: dict[str, Any]) -> Iterator[str]:
    sizes = report["bytes"]
    weights = report["weights"]
    yield f"model     {report['model_type']}, {', '.join([report['dtype'], *report['packed']])}"
    yield f"devices   {report['devices']}; mesh {report['mesh']}"
    yield f"workload  {report['batch_size']} x {report['context']} tokens"
    yield ""
    yield "On each device" if report["bytes_of"] == "device" else "In the host's memory"
    rows = {
        "experts": weights["experts"],
        "attention": weights["attention"],
        "embedding and head": weights["embedding_and_head"],
        "routers and norms": weights["other"],
        f"KV cache for {report['cache_tokens']} tokens": sizes["cache"],
        "one array of the KV cache, during growth": sizes["cache_growth"],
        "allowance for working memory": sizes["working"],
        "total": sizes["total"],
    }
    for label, byte_count in rows.items():
        yield f"  {label:<36}{format_bytes(byte_count):>10}"
    yield ""
    if report["fits"] is None:
        yield "These devices are not local: give --device-memory to check whether it fits."
        return
    memory = format_bytes(report["memory"])
    unused_bytes = report["memory"] - sizes["total"]
    if report["fits"]:
        yield f"It fits in {memory}, with {format_bytes(unused_bytes)} free."
    else:
        yield f"It does not fit in {memory}: it needs {format_bytes(-unused_bytes)} more."
    if report["longest_context"]:
        yield f"The longest context that fits at this batch size is {report['longest_context']}."
    for suggestion in report["would_fit"]:
        yield f"It would fit with {suggestion}"
