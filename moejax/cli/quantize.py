"""`moejax quantize`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from moejax.cli.arguments import select_options
from moejax.cli.convert import format_conversion_report
from moejax.errors import MoejaxError
from moejax.files.io import read_json, read_text
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.quant.recipe import Recipe
from moejax.tools.plan import plan_quantization
from moejax.utils.formatting import format_bytes, format_table
lazy from moejax.tools.quantize import quantize_checkpoint  # a dry run does not import the engine


def run_command(options: Namespace) -> None:
    if not options.destination and not options.dry_run:
        raise MoejaxError("give a destination, or --dry-run")
    recipe = _read_recipe(options)
    checkpoint = ModelCheckpoint(options.source, options.config, recipe)
    if options.dry_run:
        report = plan_quantization(checkpoint, recipe)
    else:
        report = quantize_checkpoint(
            checkpoint,
            recipe,
            options.destination,
            calibration_text=read_text(options.calibration) if options.calibration else None,
            num_tokens=options.tokens,
            **select_options(options, "mesh", "format", "overwrite", "tokenizer"),
        )
    if options.json:
        print(json.dumps(report))
        return
    print("\n".join(_format_plan(report["summary"])))
    if not options.dry_run:
        print(format_conversion_report(report))
        print(_format_quality(report))


def _read_recipe(options: Namespace) -> Recipe:
    if options.recipe:
        recipe = Recipe.from_dict(read_json(options.recipe))
    else:
        recipe = Recipe.from_plan(options.plan)
    if options.budget:
        return Recipe.from_dict({**recipe.definition, "memory_budget_bytes": options.budget})
    return recipe


def _format_plan(summary: dict[str, Any]) -> Iterator[str]:
    rows = [("rule", "tensors", "before", "after")]
    for name, totals in [*summary["rule_summary"].items(), ("total", summary)]:
        source_size = format_bytes(totals["source_bytes"])
        output_size = format_bytes(totals["output_bytes"])
        rows.append((name, totals["tensor_count"], source_size, output_size))
    yield from format_table(rows, left_aligned_count=1)
    yield ""
    bits_per_weight = 8 * summary["output_bytes"] / max(summary["output_logical_parameters"], 1)
    yield f"That is {bits_per_weight:.2f} bits per weight."
    if summary["dropped_bytes"]:
        yield f"The total includes {format_bytes(summary['dropped_bytes'])} that is dropped."
    if summary["runtime_reserve_bytes"] is not None:
        yield _format_budget(summary)


def _format_budget(summary: dict[str, Any]) -> str:
    budget = format_bytes(summary["memory_budget_bytes"])
    reserve_bytes = summary["runtime_reserve_bytes"]
    if reserve_bytes < 0:
        return f"It is {format_bytes(-reserve_bytes)} over the budget of {budget}."
    text = f"It leaves {format_bytes(reserve_bytes)} of the budget of {budget}"
    if not summary["meets_reserve_floor"]:
        text += f", less than the reserve of {format_bytes(summary['runtime_reserve_floor_bytes'])}"
    return f"{text}."


def _format_quality(report: dict[str, Any]) -> str:
    quality = report["quality"]
    if not quality:
        return f"Its predictions were not measured: {report['unmeasured']}."
    source = "sampled from the original" if quality["text"] == "sampled" else quality["text"]
    return (
        f"On {quality['tokens']} tokens {source}, the KL divergence is "
        f"{quality['kl_divergence']:.4f}, and perplexity goes from "
        f"{quality['perplexity_before']:.2f} to {quality['perplexity_after']:.2f}."
    )
