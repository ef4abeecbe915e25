"""`moejax generate`."""

import collections
import contextlib
import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from moejax.cli.checkpoint import open_checkpoint
from moejax.cli.console import StreamPrinter, print_stderr
from moejax.cli.engine import load_engine, read_sampling_options, reject_unused_sampling_options
from moejax.cli.launch import join_distributed_job
from moejax.errors import MoejaxError
from moejax.files.io import lock_file
from moejax.generation.config import EngineConfig
from moejax.generation.engine import Engine
from moejax.generation.inputs import (
    InputProcessor,
    Prompt,
    assign_media_to_prompts,
    is_conversation,
    needs_tokenizer,
)
from moejax.generation.outputs import Completion, Piece
from moejax.generation.sampling_params import SamplingParams
from moejax.loading.abstract import build_unsharded_abstract_model
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.media.reader import MODALITIES
from moejax.models.multimodal import MultimodalInput, load_input
from moejax.parallel import distributed
from moejax.text.tokenizer import Tokenizer
from moejax.tools import run_description
from moejax.tools.prompt_file import Record, read_prompts
from moejax.tools.results_file import ExistingResults, format_result
from moejax.tools.run_description import Description


@dataclasses.dataclass(frozen=True)
class _Task:
    """A record, with the command's options applied to it."""

    record: Record
    prompt: Prompt
    sampling_params: SamplingParams
    description: Description


def run_command(options: Namespace) -> None:
    """Validates the options and every prompt, and only then loads the model and generates."""
    sampling_options = read_sampling_options(options, "ignore_eos")
    if (options.image or options.audio) and not options.input:
        options.prompt = options.prompt or ""
    _validate_options(options)
    with join_distributed_job(options), contextlib.ExitStack() as stack:
        with distributed.propagate_errors():
            records = _read_records(options)
            tasks = [
                _build_generation_task(record, sampling_options, options) for record in records
            ]
            _reject_unused_options(tasks, options)
            checkpoint = open_checkpoint(options)
            media_inputs = _load_media_inputs(checkpoint, options)
            tokenizer = _read_optional_tokenizer(checkpoint, tasks, options)
            _validate_tasks(checkpoint, tasks, media_inputs, tokenizer)
            finished_count = 0
            model_description = None
            if options.output and distributed.is_main_process():
                stack.enter_context(lock_file(options.output))
                finished_count, model_description = _resume_output(checkpoint, tasks, options)
            finished_count = distributed.broadcast_object(finished_count)
        if finished_count:
            print_stderr(f"{options.output} already has {finished_count} of {len(tasks)} results")
        if finished_count == len(tasks):
            return
        config = EngineConfig(batch_size=options.batch_size)
        engine = load_engine(checkpoint, options, tokenizer, config)
        if options.input:
            remaining_tasks = tasks[finished_count:]
            truncated_count = _write_results(engine, remaining_tasks, model_description, options)
        else:
            completion = _stream_completion(
                engine, tasks[0].prompt, sampling_options | media_inputs, as_json=options.json
            )
            truncated_count = 1 if completion.finish_reason == "length" else 0
        _print_statistics(engine, options)
        if truncated_count:
            _print_truncation_notice(truncated_count, tasks, options)


def _validate_options(options: Namespace) -> None:
    if options.input and (options.image or options.audio):
        raise MoejaxError(
            "--image and --audio apply to a single prompt; with --input, put the files in each "
            "record's messages"
        )
    if (options.prompt is None) == (options.input is None):
        raise MoejaxError("give either a prompt or --input")
    if options.output and not options.input:
        raise MoejaxError("--output requires --input")
    if options.raw and (options.system or options.reasoning_effort):
        option = "--system" if options.system else "--reasoning-effort"
        raise MoejaxError(f"{option} is part of the chat format, which --raw disables")


def _read_records(options: Namespace) -> list[Record]:
    """Returns process 0's records, since the others may lack its files and its standard input."""
    is_main = distributed.is_main_process()
    records = []
    if options.input and (is_main or options.input.is_file()):
        records = read_prompts(options.input)
    elif not options.input and is_main:
        records = [Record(0, sys.stdin.read() if options.prompt == "-" else options.prompt)]
    local_fields = [vars(record) for record in records]
    shared_fields = distributed.broadcast_object(local_fields)
    if local_fields and not is_main and local_fields != shared_fields:
        raise MoejaxError(f"{options.input} is not the same as process 0's")
    return [Record(**fields) for fields in shared_fields]


def _build_generation_task(record: Record, defaults: dict[str, Any], options: Namespace) -> _Task:
    """Applies the command's options to `record`, whose own keys take precedence."""
    prompt: Any = record.prompt
    raw = isinstance(prompt, str) and (options.raw if record.raw is None else record.raw)
    if isinstance(prompt, str) and (prompt or options.image or options.audio) and not raw:
        prompt = [{"role": "user", "content": prompt}]
    system = record.system
    with _prefix_errors_with_location(record):
        if is_conversation(prompt):
            if system := system or options.system:
                prompt = [{"role": "system", "content": system}, *prompt]
        elif system:
            raise MoejaxError('"system" is part of the chat format, so the prompt must be messages')
        else:
            defaults = defaults | {"reasoning_effort": None}
        params = record.resolve_sampling_params(defaults)
    description = run_description.describe_settings(params, system=system, raw=raw)
    if options.input and params.seed is not None:
        params = dataclasses.replace(params, seed=record.derive_seed(params.seed))
    return _Task(record, prompt, params, description)


def _reject_unused_options(tasks: list[_Task], options: Namespace) -> None:
    """Rejects an option that applies to no prompt."""
    if not any(task.sampling_params.temperature for task in tasks):
        reject_unused_sampling_options(options)
    if not options.input:
        return
    has_chat = any(is_conversation(task.prompt) for task in tasks)
    if not has_chat and (options.system or options.reasoning_effort):
        option = "--system" if options.system else "--reasoning-effort"
        raise MoejaxError(f"{option} has no effect: no prompt in {options.input} is a chat")
    if options.raw and all(is_conversation(task.prompt) for task in tasks):
        raise MoejaxError(f"--raw has no effect: every prompt in {options.input} is a chat")


def _load_media_inputs(
    checkpoint: ModelCheckpoint, options: Namespace
) -> dict[str, list[MultimodalInput]]:
    """Reads and preprocesses the files of `--image` and `--audio`, by modality."""
    media_inputs = {}
    for modality in MODALITIES:
        if paths := getattr(options, modality):
            encoders = checkpoint.unsharded_abstract_model.encoders
            media_inputs[modality] = [load_input(encoders, modality, path) for path in paths]
    return media_inputs


def _read_optional_tokenizer(
    checkpoint: ModelCheckpoint, tasks: list[_Task], options: Namespace
) -> Tokenizer | None:
    """Returns the tokenizer, or None if the checkpoint has no usable one and no task needs it."""
    try:
        return read_tokenizer(checkpoint, options.tokenizer)
    except MoejaxError:
        if options.tokenizer or any(map(_requires_tokenizer, tasks)):
            raise
        return None


def _requires_tokenizer(task: _Task) -> bool:
    params = task.sampling_params
    return needs_tokenizer(task.prompt) or bool(params.stop) or params.json_schema is not None


def _validate_tasks(
    checkpoint: ModelCheckpoint,
    tasks: list[_Task],
    media_inputs: dict[str, list[MultimodalInput]],
    tokenizer: Tokenizer | None,
) -> None:
    """Processes each task as the engine will, for an abstract model of one layer."""
    config = checkpoint.config
    model = build_unsharded_abstract_model(config.truncate_layers(1))
    processor = InputProcessor(model, tokenizer, config.max_position_embeddings)
    media_sources = assign_media_to_prompts(media_inputs, 1)
    for task in tasks:
        with _prefix_errors_with_location(task.record):
            processor.build_sequences([task.prompt], media_sources, [task.sampling_params], {})


@contextlib.contextmanager
def _prefix_errors_with_location(record: Record) -> Iterator[None]:
    """Prefixes the message of a `MoejaxError` with the record's file and line."""
    try:
        yield
    except MoejaxError as error:
        if not record.source_location:
            raise
        raise MoejaxError(f"{record.source_location}: {error}") from error


def _resume_output(
    checkpoint: ModelCheckpoint, tasks: list[_Task], options: Namespace
) -> tuple[int, Description]:
    """Returns the number of results that `--output` has, and the description of the model.

    The file is changed only once all its results are known to be this command's.
    """
    records = [task.record for task in tasks]
    existing = ExistingResults.read_file(options.output, records)
    configuration = run_description.describe_configuration(checkpoint, options.tokenizer)
    # These are compared first, because describing a Hub model's weights downloads them.
    existing.validate_descriptions(records, [configuration | task.description for task in tasks])
    weights = run_description.describe_weights(checkpoint, options.dtype, options.adapter)
    existing.validate_descriptions(records, [weights] * len(records))
    if unverified_count := existing.descriptions.count(None):
        print_stderr(
            f"{unverified_count} results in {options.output} do not record their model and "
            "settings, and are kept unverified"
        )
    existing.repair_last_line()
    return len(existing.descriptions), weights | configuration


def _stream_completion(
    engine: Engine, prompt: Prompt, generate_options: dict[str, Any], *, as_json: bool
) -> Completion:
    """Prints the completion as it is generated, or as one JSON object at the end."""
    printer = StreamPrinter()
    pieces = []
    for piece in engine.stream([prompt], **generate_options):
        pieces.append(piece)
        if not as_json:
            printer.print_piece(piece)
    completion = Completion.from_pieces(pieces)
    print(json.dumps(completion.to_dict(), ensure_ascii=False) if as_json else "", flush=True)
    return completion


def _write_results(
    engine: Engine, tasks: list[_Task], model_description: Description | None, options: Namespace
) -> int:
    """Writes a result for each task, and returns the number that the token limit truncated."""
    path = options.output if distributed.is_main_process() else None
    request_group = engine.prepare_batch(
        [task.prompt for task in tasks], [task.sampling_params for task in tasks]
    )
    truncated_count = 0
    with path.open("a", encoding="utf-8") if path else contextlib.nullcontext(sys.stdout) as file:
        completions = tqdm(
            _yield_completions_in_order(request_group),
            total=len(tasks),
            unit="prompt",
            disable=not path,
        )
        for task, completion in zip(tasks, completions, strict=True):
            description = model_description and model_description | task.description
            print(format_result(task.record, completion, description), file=file, flush=True)
            if completion.finish_reason == "length" and task.sampling_params.max_tokens:
                truncated_count += 1
    return truncated_count


def _yield_completions_in_order(pieces: Iterable[Piece]) -> Iterator[Completion]:
    """Yields the completions in order, each as soon as it and all before it are finished."""
    pending: dict[int, list[Piece]] = collections.defaultdict(list)
    next_index = 0
    for piece in pieces:
        pending[piece.index].append(piece)
        while next_index in pending and pending[next_index][-1].finish_reason:
            yield Completion.from_pieces(pending.pop(next_index))
            next_index += 1


def _print_statistics(engine: Engine, options: Namespace) -> None:
    statistics = engine.statistics
    prefill = statistics.prefill
    decode = statistics.decode
    print_stderr(
        f"prefill {prefill.tokens} tokens in {prefill.seconds:.1f} s; decode {decode.tokens} "
        f"tokens at {decode.tokens_per_second:.1f} tokens/s (including any compilation)"
    )
    if options.draft:
        print_stderr(f"{statistics.accepted} of {statistics.drafted} draft tokens were accepted")


def _print_truncation_notice(truncated_count: int, tasks: list[_Task], options: Namespace) -> None:
    subject = f"{truncated_count} of the completions" if options.input else "the completion"
    limit = f"--max-tokens {options.max_tokens}"
    if any("max_tokens" in task.record.settings for task in tasks):
        limit += ", or a record's max_tokens"
    print_stderr(f"the token limit truncated {subject} ({limit})")
