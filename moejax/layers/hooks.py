"""The named hook points of a decoder layer, at which activations can be captured or patched."""

from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.errors import MoejaxError


class ActivationPatch(nnx.Module):
    """Adds to the activation at one hook point, or replaces it.

    Args:
        point: The name of the hook point.
        values: The vectors to add or substitute.
        value_indices: Position p uses `values[:, value_indices[p]]`, or is unchanged if that index
            is negative. The last index also applies to all later positions.
        replaces: Whether the vectors replace the activation instead of being added to it.
    """

    def __init__(
        self,
        point: str,
        values: Float[Array, "#batch num_values features"],
        value_indices: Int[Array, " num_positions"],
        *,
        replaces: bool,
    ) -> None:
        self.point = point
        self.replaces = replaces
        self.values = nnx.Variable(values)
        self.value_indices = nnx.Variable(value_indices)

    def __call__(
        self, x: Float[Array, "batch seq_len features"], positions: Int[Array, "#batch seq_len"]
    ) -> Float[Array, "batch seq_len features"]:
        values = self.values[...]
        if len(values) not in (1, len(x)):
            raise MoejaxError(
                f"the {self.point} patch has batch size {len(values)}, but the input has batch "
                f"size {len(x)}"
            )
        indices = self.value_indices[...].at[positions].get(mode="clip")[..., None]
        token_values = jnp.take_along_axis(values, jnp.maximum(indices, 0), axis=1)
        return jnp.where(indices < 0, x, token_values if self.replaces else x + token_values)


class ActivationHooks:
    """Applies patches and captures activations during one call of a decoder layer.

    With no patch and nothing to capture, it adds no operation to the program.

    Args:
        capture: The hook points whose activations are stored in `intermediates`.
        patches: The patches to apply, in order.
        positions: The position of each token. It is required if there are patches.
    """

    def __init__(
        self,
        capture: Collection[str] = (),
        patches: Sequence[ActivationPatch] = (),
        positions: Int[Array, "#batch seq_len"] | None = None,
    ) -> None:
        self.intermediates: dict[str, Array] = {}
        self._capture = capture
        self._patches = patches
        self._positions = positions

    def __call__(self, point: str, activation: Array) -> Array:
        """Returns `activation` with the patches of `point` applied, and captures the result."""
        for patch in self._patches:
            if patch.point == point:
                assert self._positions is not None, "patches require positions"
                activation = patch(activation, self._positions)
        self.record_lazy_activation(point, lambda: activation)
        return activation

    def record_lazy_activation(self, point: str, compute_activation: Callable[[], Array]) -> None:
        """Calls `compute_activation` and stores its result, only if `point` is captured."""
        if point in self._capture:
            self.intermediates[point] = compute_activation()
