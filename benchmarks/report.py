"""Formats and plots the results of a comparison."""

import collections
import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Results = dict[str, dict[str, float]]  # of one round, by engine and then by workload
ROOFLINE = "roofline"  # the engine name of upper bounds
DETAILS = "details"  # the engine name of values that are not speeds

_COLORS = {"moejax": "#0072b2", "llama.cpp": "#e69f00", "transformers": "#999999"}
_BAR_HEIGHT = 0.28


class Report:
    def __init__(self) -> None:
        # The value of each round, by model, workload and engine.
        self._values: dict[tuple[str, str, str], list[float]] = collections.defaultdict(list)

    def add_results(self, model_name: str, results: Results) -> None:
        print(model_name, json.dumps(results), file=sys.stderr, flush=True)
        for engine, values in results.items():
            for workload, value in values.items():
                self._values[model_name, workload, engine].append(value)

    def format_table(self) -> str:
        """Returns a Markdown table with a row for each baseline, followed by the details."""
        header = "| Model | Workload | moejax | Baseline | Its speed | Ratio | Roofline |"
        lines = [header, "|---" * 7 + "|"]
        details = []
        for (model_name, workload, engine), values in self._values.items():
            if engine == DETAILS:
                details.append(f"{model_name}, {workload}: {_format_range(values)}")
            elif engine not in ("moejax", ROOFLINE):
                moejax_values = self._values[model_name, workload, "moejax"]
                bounds = self._values.get((model_name, workload, ROOFLINE))
                cells = [
                    *(model_name, workload, _format_range(moejax_values)),
                    *(engine, _format_range(values)),
                    f"{median(moejax_values) / median(values):.2f}",
                    _format_number(median(bounds)) if bounds else "",
                ]
                lines.append(f"| {' | '.join(cells)} |")
        return "\n".join([*lines, "", *details])

    def save_plot(self, output_file: Path) -> None:
        """Plots each engine's median speed as a fraction of the roofline."""
        speeds = {key: median(values) for key, values in self._values.items()}
        rows = [(model, workload) for model, workload, engine in speeds if engine == "moejax"]
        figure = Figure(figsize=(8, 1 + 0.45 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for engine_index, (engine, color) in enumerate(_COLORS.items()):
            measured_rows = [row for row in rows if (*row, engine) in speeds]
            offset = _BAR_HEIGHT * (engine_index - 1)
            positions = [rows.index(row) + offset for row in measured_rows]
            fractions = [speeds[*row, engine] / speeds[*row, ROOFLINE] for row in measured_rows]
            labels = [f"{speeds[*row, engine]:.3g}" for row in measured_rows]
            bars = axes.barh(positions, fractions, _BAR_HEIGHT, color=color, label=engine)
            axes.bar_label(bars, labels, size=7, padding=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(rows)), [": ".join(row) for row in rows], size=9)
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("Fraction of the roofline; labels are tokens/s")
        figure.legend(loc="outside upper right", ncols=len(_COLORS), frameon=False)
        figure.savefig(output_file, dpi=110)


def _format_number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _format_range(values: list[float]) -> str:
    text = _format_number(median(values))
    if len(values) == 1:
        return text
    return f"{text} ({_format_number(min(values))} to {_format_number(max(values))})"
