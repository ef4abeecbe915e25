"""Layers that read the inputs of the previous few tokens, which they keep in the cache."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt32

from moejax.layers.context import ModelContext
from moejax.layers.kv_cache import (
    AttentionMetadata,
    BatchMetadata,
    CacheGroup,
    CacheSpec,
    get_positions,
    get_storage_dtype,
    remove_rank_axis,
)
from moejax.ops.cached_attention import CacheAddresses, write_pages

_PAGE_SIZE = 8  # positions

# The bits of float32 inputs. They are paged like sliding-window keys, so the engine shares and
# rolls back both in the same way.
ConvCache = UInt32[Array, "num_pages 1 page_size channels"]


class ConvState(nnx.Module):
    """Provides each token with the inputs of the `lookback` tokens before it.

    `axis` is the logical axis of the channels, if they are sharded.
    """

    def __init__(
        self, channels: int, lookback: int, context: ModelContext, axis: str | None = None
    ) -> None:
        self.channels = channels
        self.lookback = lookback
        self.axis = axis
        self.context = context

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup(self.lookback + 1, _PAGE_SIZE)

    def get_cache_spec(self) -> CacheSpec:
        """Returns the spec of the pages of inputs."""
        return CacheSpec(
            group=self.cache_group,
            num_heads=1,
            entry_size=self.channels,
            dtype=get_storage_dtype(jnp.float32),
            sharding=self.context.mesh_layout.get_sharding("batch", None, None, self.axis),
        )

    def get_previous_inputs(
        self,
        x: Float[Array, "batch seq_len channels"],
        metadata: BatchMetadata,
        state: ConvCache | None,
    ) -> tuple[list[Float[Array, "batch seq_len channels"]], ConvCache | None]:
        """Returns `x` delayed by `lookback` down to 1 positions, and the updated state.

        Inputs before the start of a sequence are zeros.
        """
        seq_len = x.shape[1]
        distances = range(self.lookback, 0, -1)
        if state is None:
            delayed_inputs = [
                jnp.pad(x, ((0, 0), (distance, 0), (0, 0)))[:, :seq_len] for distance in distances
            ]
        else:
            assert isinstance(metadata, AttentionMetadata), "a cache requires AttentionMetadata"
            mesh_layout = self.context.mesh_layout
            input_spec = mesh_layout.get_spec("batch", None, self.axis)
            state_spec = mesh_layout.get_spec("batch", None, None, self.axis)
            sharded_update = mesh_layout.shard_map(
                self._update_and_read_state,
                (state_spec, mesh_layout.get_spec("batch"), input_spec),
                (input_spec, state_spec),
            )
            addresses = metadata.get_addresses(self.cache_group)
            delayed_inputs, state = sharded_update(state, addresses, x)
        positions = get_positions(metadata, seq_len)[..., None]
        previous_inputs = [
            jnp.where(positions >= distance, inputs, 0)
            for distance, inputs in zip(distances, delayed_inputs, strict=True)
        ]
        return previous_inputs, state

    def _update_and_read_state(
        self, state: ConvCache, addresses: CacheAddresses, x: Float[Array, "1 seq_len channels"]
    ) -> tuple[list[Float[Array, "1 seq_len channels"]], ConvCache]:
        addresses = remove_rank_axis(addresses)
        state = write_pages(state, addresses, x.swapaxes(0, 1))
        delayed_inputs = []
        for distance in range(self.lookback, 0, -1):
            page_ids, offsets = addresses.locate_tokens(state, distance)
            delayed_inputs.append(state[page_ids, 0, offsets].view(jnp.float32)[None])
        return delayed_inputs, state


class ShortConvolution(ConvState):
    """Adds a causal depthwise convolution to its input. The last tap is the current token's."""

    def __init__(
        self, channels: int, kernel_size: int, context: ModelContext, axis: str | None = None
    ) -> None:
        super().__init__(channels, kernel_size - 1, context, axis)
        self.weight = context.create_param((channels, 1, kernel_size), (axis, None, None))

    def __call__(
        self,
        x: Float[Array, "batch seq_len channels"],
        metadata: BatchMetadata,
        state: ConvCache | None,
    ) -> tuple[Float[Array, "batch seq_len channels"], ConvCache | None]:
        """Returns the output and the updated state."""
        previous_inputs, state = self.get_previous_inputs(x, metadata, state)
        taps = self.weight[...].astype(jnp.float32)[:, 0].T
        return x + sum(map(jnp.multiply, taps, [*previous_inputs, x], strict=True)), state
