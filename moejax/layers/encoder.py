"""The base class of image and audio encoders, and the layers that they are built from."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moejax.layers.context import ModelContext
from moejax.layers.linear import Linear, apply_linear, apply_linear_layers
from moejax.layers.mlp import Mlp
from moejax.layers.norm import LayerNorm, add_residual_and_normalize
from moejax.ops.attention import bidirectional_attention


class EncoderChunk(NamedTuple):
    """A part of an input that is encoded on its own.

    Attributes:
        features: The encoder's input. All chunks have one shape, so the encoder compiles once.
        num_tokens: The number of output embeddings that are not padding.
    """

    features: np.ndarray
    num_tokens: int


class Encoder(nnx.Module):
    """Converts an image or audio into embeddings, which replace those of placeholder tokens.

    Attributes:
        placeholder: The id of the placeholder token.
        bos_token_id: If set, a prompt that has no placeholder is prefixed with this token,
            followed by the embeddings.
    """

    placeholder: int
    bos_token_id: int | None = None

    def preprocess_signal(self, signal: np.ndarray) -> Sequence[EncoderChunk]:
        """Splits `[height, width, 3]` uint8 pixels, or mono 16 kHz samples, on the host."""
        raise NotImplementedError

    def __call__(
        self, features: Array, num_tokens: Int[Array, ""]
    ) -> Float[Array, "max_tokens hidden_size"]:
        """Encodes one chunk. Only the first `num_tokens` embeddings are valid."""
        raise NotImplementedError


def split_rows_into_chunks(rows: np.ndarray, chunk_size: int) -> list[EncoderChunk]:
    """Splits the input of an encoder that emits one embedding per row. The last chunk is padded."""
    padding = [(0, 0)] * rows.ndim
    padding[0] = (0, -len(rows) % chunk_size)
    padded = np.pad(rows, padding)
    return [
        EncoderChunk(padded[start : start + chunk_size], min(chunk_size, len(rows) - start))
        for start in range(0, len(rows), chunk_size)
    ]


class Convolution(nnx.Module):
    """A 2D convolution with a square kernel, on channels-last images."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        context: ModelContext,
        *,
        kernel_size: int,
        stride: int,
        padding: int,
    ) -> None:
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        self.filters: nnx.Variable = context.create_param(shape, (None, None))
        self.bias = context.create_param((out_channels,), (None,))
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.context = context

    def __call__(
        self,
        x: Float[Array, "num_images height width in_channels"],
        image_mask: Bool[Array, " num_images"] | None = None,
    ) -> Float[Array, "num_images out_height out_width out_channels"]:
        """Multiplies each patch by the filters, so every backend and quantization is supported."""
        kernel_size = self.kernel_size
        stride = self.stride
        num_images = len(x)
        padding = (self.padding, self.padding)
        x = jnp.pad(x.astype(self.context.dtype), ((0, 0), padding, padding, (0, 0)))
        out_height = (x.shape[1] - kernel_size) // stride + 1
        out_width = (x.shape[2] - kernel_size) // stride + 1
        if kernel_size == stride:
            x = x[:, : out_height * kernel_size, : out_width * kernel_size]
            patches = x.reshape(num_images, out_height, kernel_size, out_width, kernel_size, -1)
            patches = patches.transpose(0, 1, 3, 5, 2, 4)
        else:
            shifted_images = [
                x[:, row::stride, column::stride][:, :out_height, :out_width]
                for row, column in np.ndindex(kernel_size, kernel_size)
            ]
            patches = jnp.stack(shifted_images, axis=-1)
        num_patches = out_height * out_width
        patches = patches.reshape(num_images, num_patches, -1)
        patch_mask = None if image_mask is None else jnp.repeat(image_mask, num_patches)
        output = apply_linear(patches, patch_mask, self.filters, self.context, transposed=True)
        return (output + self.bias[...]).reshape(num_images, out_height, out_width, -1)


class EncoderLayer(nnx.Module):
    """A pre-norm layer with bidirectional attention. Encoders are small, so it is replicated."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_heads: int,
        activation: Callable[[Array], Array],
        epsilon: float,
        context: ModelContext,
    ) -> None:
        def make_projection() -> Linear:
            return Linear(hidden_size, hidden_size, (None, None), context, bias=True)

        self.attention_norm = LayerNorm(hidden_size, epsilon, context)
        self.q_proj = make_projection()
        self.k_proj = make_projection()
        self.v_proj = make_projection()
        self.o_proj = make_projection()
        self.mlp_norm = LayerNorm(hidden_size, epsilon, context)
        self.mlp = Mlp((hidden_size, intermediate_size, hidden_size), activation, context)
        self.num_heads = num_heads
        self.context = context

    @jax.jit  # Layers of the same structure are traced once.
    def __call__(
        self, x: Float[Array, "1 seq_len hidden_size"], num_tokens: Int[Array, ""]
    ) -> Float[Array, "1 seq_len hidden_size"]:
        """Runs the layer. Tokens from index `num_tokens` on are padding."""
        context = self.context
        token_mask = jnp.arange(x.shape[1])[None] < num_tokens

        def compute_attention(query: Array, keys: Array, values: Array, kv_lens: Array) -> Array:
            scale = 1 / math.sqrt(query.shape[-1])
            return bidirectional_attention(
                query, keys, values, kv_lens, scale=scale, kernels=context.kernels
            )

        projections = [self.q_proj, self.k_proj, self.v_proj]
        qkv = [
            projected.astype(context.dtype).reshape(*token_mask.shape, self.num_heads, -1)
            for projected in apply_linear_layers(projections, self.attention_norm(x), token_mask)
        ]
        replicated_attention = context.mesh_layout.shard_map(compute_attention, jax.P(), jax.P())
        attention_output = replicated_attention(*qkv, num_tokens[None]).reshape(x.shape)
        attention_output = self.o_proj(attention_output, token_mask)
        x, normalized = add_residual_and_normalize(self.mlp_norm, x, attention_output)
        return x + self.mlp(normalized, token_mask)
