"""Compiles the training step for a model's mesh, and runs it."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.stages import Compiled
from jaxtyping import Array

from moejax.errors import MoejaxError
from moejax.loading.abstract import get_quantized_weights
from moejax.lora.inject import get_lora_params
from moejax.models.base import (
    LanguageModel,
    is_decoder_param,
    remove_load_metadata,
    validate_model,
)
from moejax.parallel import distributed
from moejax.parallel.compilation import enable_compilation_cache
from moejax.parallel.sharding import MeshLayout
from moejax.tuning.batches import BATCH_DTYPES, Batch, validate_batch
from moejax.tuning.loss import score_tokens
from moejax.tuning.step import (
    StepOutput,
    TrainState,
    TrainStep,
    Weights,
    assign_weights,
    sum_microbatch_results,
)
from moejax.utils.math import ceil_div
from moejax.utils.memory import count_device_bytes, get_min_free_bytes, get_required_bytes
from moejax.utils.pytree import get_shardings, get_variables
from moejax.utils.validation import validate_integer, validate_positive

# With remat=None, a step that needs more than this fraction of the free memory is rematerialized.
_MAX_MEMORY_FRACTION = 0.9
# By default XLA schedules a gradient's work as early as possible, which takes more memory.
_CPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_experimental_ynn_fusion_type": "",
}


class Trainer:
    """Trains a model's LoRA adapter, or all of its decoder and head if it has no adapter.

    The model is updated in place.

    Args:
        model: The model to train. An abstract model supports only `compile_step`.
        optimizer: An optax optimizer.
        accumulate: The number of microbatches per batch, for gradient accumulation.
        balance: The coefficient of the load-balancing loss.
        remat: Whether to recompute each layer in the backward pass, which saves memory. By
            default it is enabled if a step would take over 90% of the free memory.

    Attributes:
        model: The model that is trained.
        steps: The number of updates applied so far.
        remat: The `remat` argument, or True once a step has needed rematerialization.
        train_step: The pure function that `compile_step` compiles.

    Raises:
        MoejaxError: If an argument is invalid, or the model has quantized weights and no adapter.
    """

    def __init__(
        self,
        model: LanguageModel,
        optimizer: optax.GradientTransformation,
        *,
        accumulate: int = 1,
        balance: float = 0.0,
        remat: bool | None = None,
    ) -> None:
        validate_model(model, allow_abstract=True)
        self._num_microbatches = validate_integer("accumulate", accumulate, minimum=1)
        balance = validate_balance(balance)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise MoejaxError(
                f"expected an optimizer such as optax.adamw(1e-4), got {optimizer!r:.80}"
            )
        enable_compilation_cache()
        self.model = model
        self.steps = 0
        self.remat = remat
        self.train_step = TrainStep(
            list_trainable_paths(model), optax.with_extra_args_support(optimizer), balance
        )
        self._state: TrainState | None = None
        self._compiled_steps: dict[tuple, Compiled] = {}

    @property
    def weights(self) -> Weights:
        """The trainable weights, by parameter path."""
        return self.train_step.get_weights(self.model)

    @property
    def state(self) -> TrainState:
        """The optimizer's state under "optimizer", and float32 master weights under "exact"."""
        if self._state is None:
            shardings = get_shardings(self.abstract_state)
            init_state = jax.jit(self.train_step.init_state, out_shardings=shardings)
            with self._mesh_layout.use_mesh():
                self._state = init_state(self.weights)
        return self._state

    @property
    def abstract_state(self) -> TrainState:
        """The shapes, dtypes and shardings of `state`."""
        return self.train_step.build_abstract_state(self.weights, self._mesh_layout)

    def step(self, batch: Batch) -> float:
        """Applies one optimizer update.

        Args:
            batch: A `Batch`, or a tuple `(tokens,)`, `(tokens, mask)` or
                `(tokens, mask, segments)`.

        Returns:
            The mean cross-entropy of the batch's scored tokens before the update, in nats.

        Raises:
            MoejaxError: If the batch is invalid, the step does not fit in memory, or the loss or
                the update is not finite. The model is then unchanged.
        """
        validate_model(self.model)
        batch = validate_batch(batch, self.model.config)
        compiled_step = self.compile_step(*batch.tokens.shape)
        state = self.state
        microbatches = self._shard_batch(batch)
        # The step donates the state, so an interrupt before the new one is stored would lose it.
        with self._mesh_layout.use_mesh(), _defer_sigint():
            output = compiled_step(jax.tree.leaves(self.model), state, microbatches)  # asynchronous
            self.set_state(output.weights, output.state, self.steps + 1)
        if not output.is_finite:
            self.steps -= 1
            raise MoejaxError(
                f"the loss or the update is not finite at step {self.steps + 1}, so the model "
                "is unchanged: lower the learning rate"
            )
        return float(output.loss)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Computes the loss without updating the model.

        Args:
            batches: Batches in any of the forms that `step` accepts.

        Returns:
            The mean cross-entropy of all scored tokens in nats, or NaN if there are none.

        Raises:
            MoejaxError: If a batch is invalid.
        """
        loss_sum = 0.0
        token_count = 0
        for raw_batch in batches:
            batch = validate_batch(raw_batch, self.model.config)
            with self._mesh_layout.use_mesh():
                loss_sum -= float(_sum_logprobs(self.model, self._shard_batch(batch)))
            token_count += int(batch.mask.sum())
        return loss_sum / token_count if token_count else math.nan

    def compile_step(self, batch_size: int, seq_len: int) -> Compiled:
        """Compiles the step for one batch shape, and checks that it fits in memory.

        `step` calls this method. Call it on an abstract model to check a run before loading.

        Args:
            batch_size: The number of rows in a batch.
            seq_len: The number of tokens in a row.

        Returns:
            The compiled step, which is cached.

        Raises:
            MoejaxError: If the step does not fit, or the model's adapter was added or removed.
        """
        cache_key = (batch_size, seq_len, remove_load_metadata(jax.tree.structure(self.model)))
        if cache_key in self._compiled_steps:
            return self._compiled_steps[cache_key]
        if list_trainable_paths(self.model) != self.train_step.paths:
            raise MoejaxError("the model gained or lost an adapter: create a new Trainer")
        # CPU devices share the host's memory.
        device_count = len(self.model.mesh.local_devices) if self._mesh_layout.is_cpu else 1
        persistent_bytes = self._estimate_persistent_bytes(device_count)
        free_bytes = self._get_free_bytes()
        if persistent_bytes > free_bytes:
            if get_lora_params(self.model):
                advice = "use quantize= (--quantize) or a lower rank, or add devices"
            else:
                advice = "train an adapter, or add devices"
            raise _build_memory_error(
                "its weights and optimizer", persistent_bytes, free_bytes, advice
            )
        for remat in (False, True) if self.remat is None else (self.remat,):
            compiled_step = self._compile_training_step(batch_size, seq_len, remat)
            temp_bytes = compiled_step.memory_analysis().temp_size_in_bytes
            required_bytes = persistent_bytes + device_count * temp_bytes
            free_bytes = self._get_free_bytes()  # the compiler retains 1 to 2 GB of host memory
            can_retry = self.remat is None and not remat
            if required_bytes <= free_bytes * (_MAX_MEMORY_FRACTION if can_retry else 1):
                self._compiled_steps[cache_key] = compiled_step
                self.remat = remat or self.remat
                return compiled_step
        advice = "raise accumulate (--accumulate), or lower batch_size (--batch-size) or length"
        advice += " (--length)" if remat else " (--length), or use remat=True (--remat)"
        raise _build_memory_error("a step", required_bytes, free_bytes, advice)

    def set_state(self, weights: Weights, state: TrainState, steps: int) -> None:
        """Replaces the trainable weights and the training state, for example from a checkpoint.

        Args:
            weights: The new value of the `weights` property.
            state: The new value of the `state` property.
            steps: The number of updates that produced them.
        """
        assign_weights(self.model, weights)
        self._state = state
        self.steps = steps

    @property
    def _mesh_layout(self) -> MeshLayout:
        return self.model.context.mesh_layout

    def _estimate_persistent_bytes(self, device_count: int) -> int:
        """Returns the bytes of weights and state that a step needs and that are not allocated."""
        abstract_weights = [x for x in jax.tree.leaves(self.model) if not isinstance(x, jax.Array)]
        abstract_state = self.abstract_state if self._state is None else None
        # The updated weights are allocated beside the old ones.
        bytes_per_device = count_device_bytes([abstract_state, self.weights])
        return get_required_bytes(abstract_weights) + device_count * bytes_per_device

    def _compile_training_step(self, batch_size: int, seq_len: int, remat: bool) -> Any:
        structure = remove_load_metadata(jax.tree.structure(self.model))

        def run_train_step(leaves: list[Array], state: TrainState, batch: Batch) -> StepOutput:
            return self.train_step(jax.tree.unflatten(structure, leaves), state, batch, remat=remat)

        shape, sharding = self._get_microbatch_layout(batch_size, seq_len)
        microbatches = Batch(
            *(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for dtype in BATCH_DTYPES)
        )
        state = self.abstract_state
        replicated = self._mesh_layout.get_sharding()
        out_shardings = StepOutput._make(
            [get_shardings(self.weights), get_shardings(state), replicated, replicated]
        )
        jitted_step = jax.jit(run_train_step, donate_argnames="state", out_shardings=out_shardings)
        compiler_options = _CPU_COMPILER_OPTIONS if self._mesh_layout.is_cpu else None
        with self._mesh_layout.use_mesh():
            lowered_step = jitted_step.lower(jax.tree.leaves(self.model), state, microbatches)
            return lowered_step.compile(compiler_options)

    def _get_microbatch_layout(
        self, batch_size: int, seq_len: int
    ) -> tuple[tuple[int, int, int], NamedSharding]:
        """Returns the shape and sharding of a batch that is padded to split evenly."""
        dp_size = self._mesh_layout.get_shard_count("batch")
        microbatch_size = dp_size * ceil_div(batch_size, self._num_microbatches * dp_size)
        shape = (self._num_microbatches, microbatch_size, seq_len)
        return shape, self._mesh_layout.get_sharding(None, "batch")

    def _shard_batch(self, batch: Batch) -> Batch:
        """Pads `batch` with empty rows, splits it into microbatches and transfers it to devices."""
        shape, sharding = self._get_microbatch_layout(*batch.tokens.shape)
        padding = ((0, shape[0] * shape[1] - len(batch.tokens)), (0, 0))

        def shard_array(array: np.ndarray) -> Array:
            padded = np.pad(array, padding).reshape(shape)
            return jax.make_array_from_callback(shape, sharding, padded.__getitem__)

        return jax.tree.map(shard_array, batch)

    def _get_free_bytes(self) -> int:
        """Returns the minimum over all processes, since they must compile the same program."""
        mesh = self.model.mesh
        return min(distributed.all_gather_object(get_min_free_bytes(mesh.local_devices), mesh))


def validate_balance(balance: float) -> float:
    return 0.0 if balance == 0 else validate_positive("balance", balance)


def list_trainable_paths(model: LanguageModel) -> list[str]:
    """Returns the paths of the adapter's parameters, or else those of the decoder and the head."""
    if lora_params := get_lora_params(model):
        return list(lora_params)
    if quantized_weights := get_quantized_weights(model):
        raise MoejaxError(
            f"quantized weights cannot be trained, and {min(quantized_weights)} is quantized: "
            "train an adapter over them, or load unquantized weights by omitting quantize= "
            "(--quantize) or with moejax convert --expand"
        )
    return [
        path
        for path, variable in get_variables(model).items()
        if isinstance(variable, nnx.Param) and is_decoder_param(path)
    ]


@contextlib.contextmanager
def _defer_sigint() -> Iterator[None]:
    """Delays the handling of SIGINT until the block ends."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    pending_signals = []
    signal.signal(signal.SIGINT, lambda *arguments: pending_signals.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if pending_signals:
        previous_handler(*pending_signals[0])


@jax.jit
def _sum_logprobs(model: LanguageModel, microbatches: Batch) -> Array:
    return sum_microbatch_results(lambda batch: score_tokens(model, *batch)[0].sum(), microbatches)


def _build_memory_error(
    purpose: str, required_bytes: int, free_bytes: int, advice: str
) -> MoejaxError:
    return MoejaxError(
        f"the run is too large: it needs {required_bytes / 1e9:.1f} GB for {purpose}, but only "
        f"{free_bytes / 1e9:.1f} GB is free; {advice}"
    )
