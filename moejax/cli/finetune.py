"""`moejax finetune`."""

import dataclasses
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from moejax.cli.arguments import select_options
from moejax.cli.checkpoint import get_load_options, open_checkpoint
from moejax.cli.console import print_stderr
from moejax.cli.launch import join_distributed_job
from moejax.errors import MoejaxError
from moejax.files.atomic import resolve_destination
from moejax.files.source import get_absolute_name
from moejax.loading.load import load_model, plan_model
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.lora.inject import add_lora
from moejax.models.base import LanguageModel
from moejax.parallel import distributed
from moejax.saving.adapter import check_destination as check_adapter_destination
from moejax.saving.adapter import save_adapter
from moejax.saving.save import check_destination, save
from moejax.tuning.run import Losses, TrainingOptions, TrainingRun
from moejax.tuning.trainer import Trainer

_LORA_OPTIONS = ("targets", "rank", "alpha")
_TRAINING_OPTIONS = (
    *("epochs", "steps", "batch_size", "length", "pack", "seed", "every"),
    *("optimizer", "learning_rate", "balance", "accumulate", "remat"),
)


def run_command(options: Namespace) -> None:
    """Validates the options and the data and compiles the step, then loads the model and trains."""
    _validate_options(options)
    with join_distributed_job(options):
        with distributed.propagate_errors():
            _validate_destination(options)
            checkpoint = open_checkpoint(options)
            load_options = get_load_options(options)
            run = _build_training_run(checkpoint, options)
            abstract_model = plan_model(checkpoint, load_options)
            _add_new_adapter(abstract_model, options)
            trainer = run.prepare_trainer(abstract_model)
        print_stderr(_format_plan(run, trainer))

        model = load_model(checkpoint, load_options)
        _add_new_adapter(model, options)
        losses = run.train_model(model)
        if options.full:
            save(model, options.destination, **select_options(options, "overwrite", "tokenizer"))
        else:
            save_adapter(model, options.destination, overwrite=options.overwrite)
        if run.checkpointer and distributed.is_main_process():
            run.checkpointer.remove_files()

        report = {
            "destination": options.destination,
            "tokens_per_second": run.tokens_per_second,
            **dataclasses.asdict(losses),
        }
        print(json.dumps(report) if options.json else _format_summary(losses, options))


def _validate_options(options: Namespace) -> None:
    lora_options = _select_explicit_options(options, *_LORA_OPTIONS)
    if lora_options and (options.full or options.adapter):
        raise MoejaxError(
            f"--{min(lora_options)} describes a new adapter, so it cannot be combined with --full "
            "or --adapter"
        )
    if options.full and options.adapter:
        raise MoejaxError("--full trains no adapter: merge it first, with moejax convert --adapter")


def _validate_destination(options: Namespace) -> None:
    if not distributed.is_main_process():
        return
    if options.full:
        check_destination(options.destination, "tensorstore", overwrite=options.overwrite)
    else:
        check_adapter_destination(options.destination, overwrite=options.overwrite)


def _build_training_run(checkpoint: ModelCheckpoint, options: Namespace) -> TrainingRun:
    try:
        held_out = float(options.held_out)
    except TypeError, ValueError:  # it is None or a file
        held_out = options.held_out
    training_options = TrainingOptions(
        held_out=held_out,
        checkpoints=_resolve_checkpoint_directory(options),
        **_select_explicit_options(options, *_TRAINING_OPTIONS),
    )
    tokenizer = read_tokenizer(checkpoint, options.tokenizer)
    run = TrainingRun(checkpoint.config, options.data, tokenizer, training_options)
    run.description["first adapter"] = options.adapter and get_absolute_name(options.adapter)
    return run


def _resolve_checkpoint_directory(options: Namespace) -> str:
    """Returns the directory for training checkpoints, which must not overlap the destination."""
    destination = resolve_destination(options.destination)
    checkpoints = options.checkpoints or f"{destination}.unfinished"
    directory = resolve_destination(checkpoints)
    if isinstance(directory, Path) and directory.is_relative_to(str(destination)):
        raise MoejaxError(
            f"--checkpoints {directory} must lie outside the destination {destination}, which is "
            "written atomically"
        )
    if isinstance(destination, Path) and destination.is_relative_to(str(directory)):
        subdirectory = destination.relative_to(str(directory)).parts[0]
        if subdirectory.isdecimal():
            raise MoejaxError(
                f"the destination {destination} must lie outside {directory / subdirectory}, "
                "because --checkpoints uses numbered directories for its steps"
            )
    return checkpoints


def _add_new_adapter(model: LanguageModel, options: Namespace) -> None:
    """Adds an adapter to `model`, unless the run trains all weights or an existing adapter."""
    if not options.full and not options.adapter:
        add_lora(model, **_select_explicit_options(options, *_LORA_OPTIONS, "seed"))


def _select_explicit_options(options: Namespace, *names: str) -> dict[str, Any]:
    """Returns the options that are not None, so that the others take the library's defaults."""
    values = select_options(options, *names)
    return {name: value for name, value in values.items() if value is not None}


def _format_plan(run: TrainingRun, trainer: Trainer) -> str:
    parameter_count = sum(weight.size for weight in trainer.weights.values())
    plan = (
        f"{len(run.examples)} examples, and {len(run.held_out_examples)} held out; "
        f"{run.steps} steps of {run.batches.batch_size} x {run.batches.length} tokens, "
        f"on {parameter_count:,} parameters"
    )
    return f"{plan}; activations are rematerialized, to save memory" if trainer.remat else plan


def _format_summary(losses: Losses, options: Namespace) -> str:
    summary = f"Wrote the {'model' if options.full else 'adapter'} to {options.destination}."
    if held_out := list(losses.held_out.values()):
        summary += f" The held-out loss went from {held_out[0]:.3f} to {held_out[-1]:.3f}."
    return summary
