"""The pure function of one training step, and the state that it passes to the next."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from moejax.lora.inject import get_lora_params
from moejax.models.base import LanguageModel
from moejax.parallel.sharding import MeshLayout
from moejax.tuning.batches import Batch
from moejax.tuning.loss import score_tokens
from moejax.utils.pytree import get_variables

type Weights = dict[str, Any]  # the trainable weights, by parameter path


class TrainState(TypedDict):
    """The state of training, apart from the model. The keys are stored in checkpoints."""

    exact: Weights  # float32 master copies of the weights that have a lower precision
    optimizer: optax.OptState


class StepOutput(NamedTuple):
    """The result of a step. Unless `is_finite`, the weights and the state are the input's."""

    weights: Weights
    state: TrainState
    loss: Array  # the cross-entropy before the update, without the load-balancing loss
    is_finite: Array


class OptimizerConstants(NamedTuple):
    """The floating-point constants in an optimizer's update, such as its learning rate."""

    literals: list[float]  # the sorted magnitudes of the Python and numpy scalars
    captured_scalars: list[float]  # the scalar JAX arrays that the optimizer closes over


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """Computes the gradients over microbatches, and applies one optimizer update.

    Attributes:
        paths: The paths of the trainable parameters.
        optimizer: The optimizer, which always receives float32 weights and gradients.
        balance: The coefficient of the load-balancing loss.
    """

    paths: list[str]
    optimizer: optax.GradientTransformationExtraArgs
    balance: float

    def __call__(
        self, model: LanguageModel, state: TrainState, microbatches: Batch, *, remat: bool
    ) -> StepOutput:
        """Runs the step on arrays of shape `[num_microbatches, batch, seq_len]`."""
        weights = self.get_weights(model)
        frozen_head = bool(get_lora_params(model))
        # Dividing by the count of the whole batch makes the loss independent of the split.
        token_count = jnp.maximum(microbatches.mask.sum(), 1)

        def compute_objective(weights: Weights, microbatch: Batch) -> tuple[Array, Array]:
            model_copy = jax.tree.map(lambda array: array, model)
            assign_weights(model_copy, weights)
            logprobs, balancing_loss = score_tokens(
                model_copy, *microbatch, remat=remat, frozen_head=frozen_head
            )
            loss = -logprobs.sum() / token_count
            if not self.balance:
                return loss, loss
            token_fraction = microbatch.mask.sum() / token_count
            return loss + self.balance * token_fraction * balancing_loss, loss

        def cast_weights_to_param_dtype(float32_weights: Weights) -> Weights:
            return {path: float32_weights[path].astype(x.dtype) for path, x in weights.items()}

        def compute_batch_objective(float32_weights: Weights) -> Array:
            function = functools.partial(
                compute_objective, cast_weights_to_param_dtype(float32_weights)
            )
            objective, _ = sum_microbatch_results(function, microbatches)
            return objective

        compute_gradients = functools.partial(
            jax.value_and_grad(compute_objective, has_aux=True), weights
        )
        (objective, loss), gradients = sum_microbatch_results(compute_gradients, microbatches)
        float32_weights, optimizer_state = self._apply_optimizer(
            weights | state["exact"],
            state["optimizer"],
            gradients,
            objective,
            compute_batch_objective,
        )
        master_weights = {path: float32_weights[path] for path in state["exact"]}
        new_weights = cast_weights_to_param_dtype(float32_weights)
        new_state = TrainState(exact=master_weights, optimizer=optimizer_state)
        is_finite = jnp.isfinite(
            objective + optax.tree.sum(gradients) + optax.tree.sum(float32_weights)
        )
        new_weights, new_state = jax.tree.map(
            functools.partial(jnp.where, is_finite), (new_weights, new_state), (weights, state)
        )
        return StepOutput(new_weights, new_state, loss, is_finite)

    def get_weights(self, model: LanguageModel) -> Weights:
        variables = get_variables(model)
        return {path: variables[path].get_value() for path in self.paths}

    def init_state(self, weights: Weights) -> TrainState:
        float32_weights = jax.tree.map(lambda x: x.astype(jnp.float32), weights)
        master_weights = {
            path: float32_weights[path] for path, x in weights.items() if x.dtype != jnp.float32
        }
        return TrainState(exact=master_weights, optimizer=self.optimizer.init(float32_weights))

    def build_abstract_state(self, weights: Weights, mesh_layout: MeshLayout) -> TrainState:
        """Returns the shapes and shardings of the state.

        An array with its weight's shape is sharded like that weight. Every array is also sharded
        over the `data` axis, as in ZeRO, if it has an unsharded axis that divides evenly.
        """
        dp_size = mesh_layout.get_shard_count("batch")

        def add_sharding(key_path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            candidates = (weights.get(getattr(entry, "key", "")) for entry in key_path)
            weight = next((x for x in candidates if x is not None and x.shape == leaf.shape), None)
            spec = [] if weight is None else list(weight.sharding.spec)
            spec += [None] * (leaf.ndim - len(spec))
            free_axes = [
                axis
                for axis, size in enumerate(leaf.shape)
                if not spec[axis] and size % dp_size == 0
            ]
            if free_axes and dp_size > 1:
                spec[free_axes[0]] = "data"
            sharding = NamedSharding(mesh_layout.mesh, PartitionSpec(*spec))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(add_sharding, jax.eval_shape(self.init_state, weights))

    def find_optimizer_constants(self, weights: Weights) -> OptimizerConstants:
        """Traces one update to find the hyperparameters, which optax hides in closures."""

        def run_first_update(float32_weights: Weights) -> Any:
            state = self.optimizer.init(float32_weights)
            gradients = float32_weights
            return self._apply_optimizer(
                float32_weights, state, gradients, jnp.zeros(()), optax.tree.sum
            )

        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), weights)
        closed_jaxpr = jax.make_jaxpr(run_first_update)(shapes)
        magnitudes = {
            abs(float(literal.val))
            for literal in _iter_literals(closed_jaxpr.jaxpr)
            if _is_float32_scalar(literal.aval) and math.isfinite(literal.val)
        }
        captured_scalars = [float(x) for x in closed_jaxpr.consts if _is_float32_scalar(x)]
        return OptimizerConstants(sorted({*magnitudes, self.balance}), captured_scalars)

    def _apply_optimizer(
        self,
        weights: Weights,
        state: optax.OptState,
        gradients: Weights,
        objective: Array,
        compute_objective: Callable[[Weights], Array],
    ) -> tuple[Any, optax.OptState]:
        """Returns the updated weights and optimizer state.

        `objective` and `compute_objective` are for optimizers that monitor the loss or do a line
        search.
        """
        updates, state = self.optimizer.update(
            gradients, state, weights, value=objective, grad=gradients, value_fn=compute_objective
        )
        return optax.apply_updates(weights, updates), state


def assign_weights(model: LanguageModel, weights: Weights) -> None:
    for path, variable in get_variables(model).items():
        if path in weights:
            variable.set_value(weights[path])


def sum_microbatch_results(function: Callable[[Batch], Any], microbatches: Batch) -> Any:
    """Sums the results of `function`, in float32, over the leading axis of `microbatches`."""

    def apply_function(microbatch: Batch) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), function(microbatch))

    def add_microbatch(accumulator: Any, microbatch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, accumulator, apply_function(microbatch)), None

    first_microbatch = jax.tree.map(lambda x: x[0], microbatches)
    if len(microbatches.tokens) == 1:
        return apply_function(first_microbatch)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(apply_function, first_microbatch))
    accumulator, _ = jax.lax.scan(add_microbatch, zeros, microbatches)
    return accumulator


def _iter_literals(jaxpr: core.Jaxpr) -> Iterator[core.Literal]:
    """Yields the literals in `jaxpr` and in the jaxprs that are nested in it."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (atom for atom in atoms if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        for value in jax.tree.leaves(list(equation.params.values())):
            if isinstance(value, core.Jaxpr):
                yield from _iter_literals(value)
            elif isinstance(value, core.ClosedJaxpr):
                yield from _iter_literals(value.jaxpr)


def _is_float32_scalar(array: Any) -> bool:
    return array.shape == () and array.dtype == jnp.float32
