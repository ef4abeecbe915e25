"""The training loop, with evaluation on held-out data and checkpoints for resuming."""

import contextlib
import dataclasses
import datetime
import functools
import inspect
import math
import sys
import time
import weakref
from numbers import Real
from typing import Any

import jax
import numpy as np
import optax
import xxhash
from tqdm import tqdm

from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.loading.tokenizer import resolve_tokenizer
from moejax.lora.fingerprint import hash_version_1_model
from moejax.lora.inject import get_lora_params, iter_lora_modules
from moejax.lora.samples import sample_model
from moejax.models.base import LanguageModel, validate_model
from moejax.models.config import Config
from moejax.parallel import distributed
from moejax.text.tokenizer import Tokenizer
from moejax.tuning.batches import MAX_SEED, Batches, Example, get_default_length
from moejax.tuning.checkpointing import TrainingCheckpointer
from moejax.tuning.examples import Data, read_examples
from moejax.tuning.trainer import Trainer, list_trainable_paths, validate_balance
from moejax.utils.math import ceil_div
from moejax.utils.pytree import get_variables
from moejax.utils.validation import validate_integer, validate_names, validate_positive

_DEFAULT_HELD_OUT_FRACTION = 0.05
_MAX_DEFAULT_HELD_OUT_COUNT = 256
_MAX_DEFAULT_EVALUATION_INTERVAL = 200
_ADAPTER_LEARNING_RATE = 3e-4
_FULL_LEARNING_RATE = 1e-5
# The digests of the trainable weights with which each live model has started a run. Training
# changes a model in place, and it must still be able to resume its own run.
_INITIAL_DIGESTS: weakref.WeakKeyDictionary[LanguageModel, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Losses:
    """The mean cross-entropy during a training run, in nats per token.

    Attributes:
        training: The loss of each step's batch, before that step's update.
        held_out: The loss on the held-out data, by the number of steps taken.
    """

    training: list[float]
    held_out: dict[int, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The keyword arguments of `finetune`, which documents them."""

    held_out: Data | float | None = None
    epochs: float = 1
    steps: int | None = None
    batch_size: int = 8
    length: int | None = None
    pack: bool = True
    optimizer: optax.GradientTransformation | str = "adamw"
    learning_rate: float | None = None
    balance: float = 0.0
    accumulate: int = 1
    remat: bool | None = None
    seed: int = 0
    every: int | None = None
    checkpoints: Source | None = None
    progress: bool = True


def finetune(
    model: LanguageModel,
    data: Data,
    tokenizer: Tokenizer | Source | None = None,
    *,
    held_out: Data | float | None = None,
    epochs: float = 1,
    steps: int | None = None,
    batch_size: int = 8,
    length: int | None = None,
    pack: bool = True,
    optimizer: optax.GradientTransformation | str = "adamw",
    learning_rate: float | None = None,
    balance: float = 0.0,
    accumulate: int = 1,
    remat: bool | None = None,
    seed: int = 0,
    every: int | None = None,
    checkpoints: Source | None = None,
    progress: bool = True,
    **unknown_options: Any,
) -> Losses:
    """Trains a model's LoRA adapter in place, or its decoder and head if it has no adapter.

    Args:
        model: The model to train.
        data: A JSON Lines file or an iterable of records, as `read_examples` accepts.
        tokenizer: A tokenizer, or its path or Hub id. Records of token ids need none.
        held_out: The validation set: more data, or the fraction of `data` to hold out. The
            default is 5%, up to 256 examples, and 0 trains on everything.
        epochs: The number of passes over the data.
        steps: The number of optimizer steps, which overrides `epochs`.
        batch_size: The number of rows in a batch.
        length: The number of tokens in a row. The default is that of `Batches`, limited to the
            model's context length.
        pack: Whether several examples share a row. They do not attend to each other.
        optimizer: An optax optimizer, which is used unchanged, or the name of one. A named
            optimizer gets gradient clipping to a global norm of 1, a linear warmup over 5% of the
            steps, and a cosine decay to a tenth of `learning_rate`.
        learning_rate: The peak learning rate of a named optimizer. The default is 3e-4 for an
            adapter, and otherwise 1e-5.
        balance: The coefficient of the load-balancing loss.
        accumulate: The number of microbatches per batch, for gradient accumulation.
        remat: Whether to recompute each layer in the backward pass, which saves memory. By
            default it is enabled if a step would take over 90% of the free memory.
        seed: The seed for shuffling and for the held-out split.
        every: The number of steps between evaluations and checkpoints. The default is a tenth of
            the run, up to 200.
        checkpoints: A local directory for training checkpoints, which all processes share. A run
            resumes from the latest checkpoint in it.
        progress: Whether to show a progress bar.
        **unknown_options: Any other keyword raises `MoejaxError`.

    Returns:
        The training and held-out losses, including those from before a resume.

    Raises:
        MoejaxError: If a record or an option is invalid, the run does not fit in memory, the loss
            is not finite, or `checkpoints` belongs to a run with other data, settings or weights.
    """
    validate_model(model)
    option_names = [field.name for field in dataclasses.fields(TrainingOptions)]
    validate_names("option", unknown_options, option_names)
    options = TrainingOptions(
        held_out=held_out,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        length=length,
        pack=pack,
        optimizer=optimizer,
        learning_rate=learning_rate,
        balance=balance,
        accumulate=accumulate,
        remat=remat,
        seed=seed,
        every=every,
        checkpoints=checkpoints,
        progress=progress,
    )
    return TrainingRun(model.config, data, resolve_tokenizer(tokenizer), options).train_model(model)


class TrainingRun:
    """A training run. The constructor reads and validates the data, and needs no model.

    Attributes:
        examples: The training examples.
        held_out_examples: The validation examples.
        batches: The training batches.
        steps: The total number of steps.
        checkpointer: The run's checkpoints, or None.
        description: The values that a resumed run must share with this one. Its keys are stored
            in `moejax_run.json`.
    """

    def __init__(
        self, config: Config, data: Data, tokenizer: Tokenizer | None, options: TrainingOptions
    ) -> None:
        self._options = options
        seed = validate_integer("seed", options.seed, minimum=0, maximum=MAX_SEED)
        self._learning_rate = _validate_learning_rate(options)
        self.checkpointer = None
        if options.checkpoints is not None:
            self.checkpointer = TrainingCheckpointer(options.checkpoints)

        # Chat formats state the date, which must not change when a run resumes.
        stored_date = self.checkpointer and self.checkpointer.stored_description.get("date")
        date = distributed.broadcast_object(stored_date or datetime.date.today().isoformat())
        read_data = functools.partial(
            read_examples,
            tokenizer=tokenizer,
            config=config,
            date=datetime.date.fromisoformat(date),
        )
        if options.held_out is None or isinstance(options.held_out, float | Real):
            self.examples, self.held_out_examples = _split_examples(
                read_data(data), options.held_out, seed
            )
        else:
            self.examples = read_data(data)
            self.held_out_examples = read_data(options.held_out)
        self.batches, self._held_out_batches = self._build_batches(config)

        steps = options.steps
        if steps is None:
            steps = math.ceil(validate_positive("epochs", options.epochs) * len(self.batches))
        self.steps = validate_integer("steps", steps, minimum=1)
        interval = options.every
        if interval is None:
            interval = min(ceil_div(self.steps, 10), _MAX_DEFAULT_EVALUATION_INTERVAL)
        self._evaluation_interval = validate_integer("every", interval, minimum=1)

        self.description = self._describe_run(date)
        distributed.assert_equal_across_processes(**self.description)
        if self.checkpointer:
            self.checkpointer.validate_run(self.description)
        self._trainer: Trainer | None = None
        self._token_count = 0
        self._step_seconds = 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """The throughput of the steps taken since this object was created, or None if none was."""
        return self._token_count / self._step_seconds if self._step_seconds else None

    def prepare_trainer(self, model: LanguageModel) -> Trainer:
        """Compiles the step and checks that it fits. `model` may be abstract."""
        options = self._options
        if self._trainer is None:
            optimizer = options.optimizer
            if isinstance(optimizer, str):
                has_adapter = bool(get_lora_params(model))
                default_rate = _ADAPTER_LEARNING_RATE if has_adapter else _FULL_LEARNING_RATE
                learning_rate = self._learning_rate or default_rate
                optimizer = _build_named_optimizer(optimizer, learning_rate, self.steps)
            self._trainer = Trainer(
                model,
                optimizer,
                accumulate=options.accumulate,
                balance=options.balance,
                remat=options.remat,
            )
        self._trainer.model = model
        self._trainer.compile_step(self.batches.batch_size, self.batches.length)
        return self._trainer

    def train_model(self, model: LanguageModel) -> Losses:
        """Trains `model` in place, starting from the latest checkpoint if there is one."""
        trainer = self.prepare_trainer(model)
        losses = Losses([], {})
        with contextlib.ExitStack() as stack:
            if checkpointer := self.checkpointer:
                stored_digest = checkpointer.stored_description.get("initial weights")
                digests = _hash_weights(model, stored_digest)
                description = self.description | _describe_trainer(trainer) | digests
                stack.enter_context(checkpointer.open_run(description))
                _INITIAL_DIGESTS.setdefault(model, set()).add(digests["initial weights"])
                if stored_losses := checkpointer.restore_checkpoint(trainer):
                    losses = _decode_losses(stored_losses)
                    print(f"resuming at step {trainer.steps} of {self.steps}", file=sys.stderr)
                else:
                    # A model that is interrupted early is then restored to its initial weights.
                    checkpointer.save_checkpoint(trainer, _encode_losses(losses))
            self._run_steps(trainer, losses)
        return losses

    def _run_steps(self, trainer: Trainer, losses: Losses) -> None:
        """Runs the remaining steps, and appends to `losses`."""
        with tqdm(
            desc="training",
            unit="step",
            initial=trainer.steps,
            total=self.steps,
            disable=not self._options.progress,
        ) as progress_bar:
            if self._held_out_batches and not trainer.steps:
                losses.held_out[0] = trainer.evaluate(self._held_out_batches)
            while trainer.steps < self.steps:
                batch = self.batches.get_batch(trainer.steps)
                start_time = time.perf_counter()
                losses.training.append(trainer.step(batch))
                self._step_seconds += time.perf_counter() - start_time
                self._token_count += int(np.count_nonzero(batch.segments))
                if trainer.steps % self._evaluation_interval == 0 or trainer.steps == self.steps:
                    if self._held_out_batches:
                        losses.held_out[trainer.steps] = trainer.evaluate(self._held_out_batches)
                    if self.checkpointer:
                        self.checkpointer.save_checkpoint(trainer, _encode_losses(losses))
                progress_bar.set_postfix_str(self._format_progress(losses), refresh=False)
                progress_bar.update()

    def _format_progress(self, losses: Losses) -> str:
        fields = [f"loss {losses.training[-1]:.3f}"]
        if losses.held_out:
            fields.append(f"held out {losses.held_out[max(losses.held_out)]:.3f}")
        fields.append(f"{self.tokens_per_second:.0f} tokens/s")
        return ", ".join(fields)

    def _build_batches(self, config: Config) -> tuple[Batches, Batches | None]:
        """Returns the training batches and any held-out batches, which have the same shape."""
        options = self._options
        max_length = config.max_position_embeddings
        length = options.length
        if length is None:
            all_examples = self.examples + self.held_out_examples
            length = min(get_default_length(all_examples, options.pack), max_length)
        make_batches = functools.partial(
            Batches,
            batch_size=options.batch_size,
            length=length,
            pack=options.pack,
            seed=options.seed,
        )
        batches = make_batches(self.examples)
        held_out_batches = make_batches(self.held_out_examples) if self.held_out_examples else None
        if length > max_length:
            raise MoejaxError(f"length={length} exceeds the model's context length of {max_length}")
        return batches, held_out_batches

    def _describe_run(self, date: str) -> dict[str, Any]:
        options = self._options
        balance = validate_balance(options.balance)
        num_microbatches = validate_integer("accumulate", options.accumulate, minimum=1)
        optimizer_name = options.optimizer if isinstance(options.optimizer, str) else None
        return {
            "date": date,
            "batches": self.batches.digest,
            "held-out data": self._held_out_batches and self._held_out_batches.digest,
            "steps": self.steps,
            "optimizer": [optimizer_name, self._learning_rate],
            "balance": balance,
            # Only the load-balancing loss depends on the number of microbatches.
            "accumulation": num_microbatches if balance else None,
        }


def _validate_learning_rate(options: TrainingOptions) -> float | None:
    if options.learning_rate is None:
        return None
    learning_rate = validate_positive("learning_rate", options.learning_rate)
    if not isinstance(options.optimizer, str):
        raise MoejaxError(
            f"learning_rate={learning_rate} cannot be applied to an optimizer object, which has "
            "its own: pass the optimizer's name, or omit learning_rate"
        )
    return learning_rate


def _split_examples(
    examples: list[Example], fraction: Any, seed: int
) -> tuple[list[Example], list[Example]]:
    """Returns the training examples and the held-out examples, each in their original order."""
    if fraction is None:
        count = min(int(_DEFAULT_HELD_OUT_FRACTION * len(examples)), _MAX_DEFAULT_HELD_OUT_COUNT)
    elif 0 <= fraction < 1 and math.ceil(fraction * len(examples)) < len(examples):
        count = math.ceil(fraction * len(examples))
    else:
        raise MoejaxError(
            f"held_out={fraction} (--held-out) must be a fraction of at least 0 that leaves some "
            f"of the {len(examples)} examples for training"
        )
    permutation = np.random.RandomState([seed]).permutation(len(examples))
    held_out_indices = set(permutation[:count].tolist())
    training = [example for i, example in enumerate(examples) if i not in held_out_indices]
    return training, [examples[index] for index in sorted(held_out_indices)]


def _build_named_optimizer(
    name: str, learning_rate: float, steps: int
) -> optax.GradientTransformation:
    """Builds the optax optimizer `name`, with gradient clipping and a warmup-cosine schedule."""
    factory = getattr(optax, name, None)
    parameters = inspect.signature(factory).parameters if inspect.isfunction(factory) else ()
    if factory is None or "learning_rate" not in parameters:
        raise MoejaxError(f"optax has no optimizer {name!r}: try adamw, adafactor, lion or sgd")
    warmup_steps = ceil_div(steps, 20)
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=learning_rate / (warmup_steps + 1),
        peak_value=learning_rate,
        warmup_steps=warmup_steps,
        decay_steps=max(steps, warmup_steps + 1),
        end_value=learning_rate / 10,
    )
    try:
        return optax.chain(optax.clip_by_global_norm(1.0), factory(learning_rate=schedule))
    except (TypeError, ValueError) as error:
        raise MoejaxError(f"optax.{name} needs more than a learning rate: {error}") from error


def _encode_losses(losses: Losses) -> list[list]:
    """Returns the JSON value that a checkpoint stores. An object's keys would become strings."""
    return [losses.training, list(losses.held_out.items())]


def _decode_losses(stored_losses: list[list]) -> Losses:
    training, held_out_pairs = stored_losses
    return Losses(training, dict(held_out_pairs))


def _hash_weights(model: LanguageModel, recorded_digest: str | None) -> dict[str, str]:
    """Returns digests of samples of the frozen weights, and of the trainable ones before training.

    If `model` has already started a run from `recorded_digest`, that is its initial digest.
    """
    trainable_paths = set(list_trainable_paths(model))
    frozen_hash = xxhash.xxh3_64()
    trainable_hash = xxhash.xxh3_64()
    for path, sample in sorted(sample_model(model).items()):
        (trainable_hash if path in trainable_paths else frozen_hash).update(sample.digest.encode())
    initial_digest = trainable_hash.hexdigest()
    if recorded_digest in _INITIAL_DIGESTS.get(model, ()):
        initial_digest = str(recorded_digest)
    return {"base weights": frozen_hash.hexdigest(), "initial weights": initial_digest}


def _describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Describes the base model, quantization, adapter and optimizer, independently of the mesh."""
    model = trainer.model
    param_specs = []
    for path, variable in get_variables(model).items():
        weight = variable.get_value()
        param_specs.append(
            (path, weight.shape, str(getattr(weight, "scheme", None) or weight.dtype))
        )
    specs_digest = xxhash.xxh3_64_hexdigest(repr(param_specs).encode())
    lora_scales = sorted({module.lora.scale for module, _ in iter_lora_modules(model)})
    if lora_scales:
        base_model: str | None = hash_version_1_model(model)
    else:  # full training changes the weights that a fingerprint would be computed from
        metadata = model.checkpoint_metadata
        base_model = metadata.source if metadata else None
    constants = trainer.train_step.find_optimizer_constants(trainer.weights)
    # Other versions trace other constants. A key that a checkpoint lacks is not compared.
    versions = f"(optax {optax.__version__}, jax {jax.__version__})"
    return {
        "model": [base_model, lora_scales, specs_digest],
        f"optimizer's settings {versions}": constants.literals,
        f"optimizer's array settings {versions}": constants.captured_scalars,
    }
