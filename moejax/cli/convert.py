"""`moejax convert`."""

import json
from argparse import Namespace
from typing import Any

from moejax.cli.arguments import select_options
from moejax.cli.checkpoint import open_checkpoint
from moejax.tools.convert import convert_checkpoint
from moejax.utils.formatting import format_bytes

_CONVERT_OPTIONS = ("format", "overwrite", "tokenizer", "dtype", "expand", "adapter")


def run_command(options: Namespace) -> None:
    report = convert_checkpoint(
        open_checkpoint(options), options.destination, **select_options(options, *_CONVERT_OPTIONS)
    )
    print(json.dumps(report) if options.json else format_conversion_report(report))


def format_conversion_report(report: dict[str, Any]) -> str:
    """Returns the result of `convert_checkpoint` as text."""
    error = report["packing_error"]
    error_text = "" if error is None else f"; the relative quantization error is {error:.3g}"
    lines = [
        f"Wrote {report['tensor_count']} tensors, {format_bytes(report['bytes'])}, to "
        f"{report['destination']} as {report['format']}{error_text}."
    ]
    if (fraction := report["retained_update_fraction"]) is not None:
        lines.append(f"The merged weights retain {fraction:.1%} of the adapter's update.")
    if report["transformers_needs_expand"]:
        lines.append("transformers does not read this quantization: for it, convert with --expand.")
    return "\n".join(lines)
