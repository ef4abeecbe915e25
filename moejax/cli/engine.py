"""The options and the engine setup that `generate`, `chat` and `serve` share."""

import time
from argparse import Namespace
from typing import Any

from moejax.cli.arguments import select_options
from moejax.cli.checkpoint import get_load_options
from moejax.cli.console import print_stderr
from moejax.errors import MoejaxError
from moejax.files.io import read_json
from moejax.generation.config import EngineConfig
from moejax.generation.engine import Engine
from moejax.generation.sampling_params import SamplingParams
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.models.base import LanguageModel
from moejax.parallel.sharding import format_devices, format_mesh_shape
from moejax.text.grammar.rules import build_json_rule
from moejax.text.tokenizer import Tokenizer
from moejax.utils.formatting import format_bytes
from moejax.utils.memory import count_bytes

_SAMPLING_OPTIONS = ("max_tokens", "top_k", "top_p", "seed", "stop", "reasoning_effort")


def read_sampling_options(options: Namespace, *extra_names: str) -> dict[str, Any]:
    """Returns validated keyword arguments for `Engine.generate`, including `extra_names`."""
    schema = None
    if options.json_schema:
        schema = read_json(options.json_schema)
        build_json_rule(schema, str(options.json_schema))  # so that an error names the file
    sampling_options = select_options(options, *_SAMPLING_OPTIONS, *extra_names)
    sampling_options |= {"temperature": options.temperature or 0.0, "json_schema": schema}
    SamplingParams.from_dict(sampling_options)
    return sampling_options


def reject_unused_sampling_options(options: Namespace) -> None:
    """Rejects `--top-k` and `--top-p` under the default temperature, which is greedy."""
    if options.temperature is None and (options.top_k or options.top_p < 1):
        option = "--top-k" if options.top_k else "--top-p"
        raise MoejaxError(f"{option} has no effect without --temperature, whose default is 0")


def load_engine(
    checkpoint: ModelCheckpoint,
    options: Namespace,
    tokenizer: Tokenizer | None,
    config: EngineConfig | None = None,
) -> Engine:
    """Loads the engine that `options` describe, and prints a summary to standard error."""
    start_time = time.perf_counter()
    engine = Engine.from_checkpoint(
        checkpoint, get_load_options(options), tokenizer, draft=options.draft, config=config
    )
    print_stderr(_format_load_summary(engine.model, time.perf_counter() - start_time))
    return engine


def _format_load_summary(model: LanguageModel, seconds: float) -> str:
    summary = f"{format_bytes(count_bytes(model))} of weights in {seconds:.1f} s"
    if model.packing_error == 0:
        summary += ", quantized exactly"
    elif model.packing_error is not None:
        summary += f", quantized with a relative error of {model.packing_error:.3g}"
    devices = format_devices(model.mesh)
    return f"{summary}; devices: {devices}; mesh: {format_mesh_shape(model.mesh.shape)}"
