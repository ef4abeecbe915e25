"""Image and audio inputs, whose embeddings replace those of placeholder tokens in a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array, ArrayLike, Float, Int

from moejax.errors import MoejaxError
from moejax.layers.decoder import MultimodalEmbeddings
from moejax.layers.encoder import Encoder, EncoderChunk
from moejax.media.reader import read_media

Encoders = Mapping[str, Encoder]  # by modality


class MultimodalInput(NamedTuple):
    """One preprocessed image or audio input.

    Attributes:
        modality: `"image"` or `"audio"`.
        chunks: The encoder's inputs, each of which is encoded independently.
        digest: A hash of the decoded pixels or samples, which the prefix cache compares.
    """

    modality: str
    chunks: Sequence[EncoderChunk]
    digest: str

    @property
    def num_embeddings(self) -> int:
        return sum(chunk.num_tokens for chunk in self.chunks)


class PlaceholderRange(NamedTuple):
    """The prompt positions, from `start` to `stop`, that receive one chunk's embeddings."""

    start: int
    chunk: EncoderChunk
    multimodal_input: MultimodalInput

    @property
    def stop(self) -> int:
        return self.start + self.chunk.num_tokens


def load_input(encoders: Encoders, modality: str, source: Any) -> MultimodalInput:
    """Decodes and preprocesses `source`, unless it is already a `MultimodalInput`."""
    if modality not in encoders:
        accepted = " and ".join(["text", *encoders])
        raise MoejaxError(
            f"the model accepts only {accepted}: its checkpoint has no encoder for {modality}"
        )
    if isinstance(source, MultimodalInput):
        return source
    signal = np.ascontiguousarray(read_media(modality, source))
    digest = f"{xxhash.xxh3_128_hexdigest(signal.data)}{signal.shape}"
    return MultimodalInput(modality, encoders[modality].preprocess_signal(signal), digest)


def to_source_list(sources: Any) -> list:
    """Returns None, one source, or a list or tuple of sources as a list."""
    if sources is None:
        return []
    # `isinstance` would also match a `MultimodalInput`, which is a named tuple.
    return list(sources) if type(sources) in (list, tuple) else [sources]


def expand_placeholders(
    encoders: Encoders, tokens: list[int], inputs: Sequence[MultimodalInput]
) -> tuple[list[int], list[PlaceholderRange]]:
    """Gives a prompt one placeholder token for each embedding of `inputs`.

    Args:
        encoders: The model's encoders.
        tokens: The prompt, with one placeholder for each input or for each embedding.
        inputs: The inputs, in prompt order within each modality.

    Returns:
        The expanded prompt, and the positions of each chunk of `inputs` in it.

    Raises:
        MoejaxError: If the placeholders do not match `inputs`.
    """
    for modality, encoder in encoders.items():
        embedding_counts = [
            multimodal_input.num_embeddings
            for multimodal_input in inputs
            if multimodal_input.modality == modality
        ]
        if embedding_counts:
            tokens = _expand_modality_placeholders(tokens, embedding_counts, encoder, modality)

    ranges = []
    search_starts = dict.fromkeys(encoders, 0)
    for multimodal_input in inputs:
        modality = multimodal_input.modality
        num_embeddings = multimodal_input.num_embeddings
        placeholder = encoders[modality].placeholder
        start = tokens.index(placeholder, search_starts[modality])
        if tokens[start : start + num_embeddings] != [placeholder] * num_embeddings:
            raise MoejaxError(
                f"the {num_embeddings} placeholders of one {modality} must be contiguous"
            )
        for chunk in multimodal_input.chunks:
            ranges.append(PlaceholderRange(start, chunk, multimodal_input))
            start += chunk.num_tokens
        search_starts[modality] = start
    return tokens, ranges


def _expand_modality_placeholders(
    tokens: list[int], embedding_counts: list[int], encoder: Encoder, modality: str
) -> list[int]:
    """Repeats each of `encoder`'s placeholders by the embedding count of its input."""
    placeholder = encoder.placeholder
    num_placeholders = tokens.count(placeholder)
    num_embeddings = sum(embedding_counts)
    if num_placeholders == 0 and encoder.bos_token_id is not None:
        text_tokens = tokens[1:] if tokens[:1] == [encoder.bos_token_id] else tokens
        return [encoder.bos_token_id, *[placeholder] * num_embeddings, *text_tokens]
    if num_placeholders == num_embeddings:
        return tokens
    if num_placeholders != len(embedding_counts):
        raise MoejaxError(
            f"the prompt has {num_placeholders} placeholders (token {placeholder}) for "
            f"{len(embedding_counts)} {modality} files: the prompt or the chat template must "
            "contain one placeholder for each file"
        )
    remaining_counts = iter(embedding_counts)
    expanded_tokens = []
    for token in tokens:
        repeat_count = next(remaining_counts) if token == placeholder else 1
        expanded_tokens += [token] * repeat_count
    return expanded_tokens


def compute_embeddings(
    encoders: Encoders,
    tokens: Int[Array | np.ndarray, "batch seq_len"],
    inputs: Sequence[MultimodalInput],
) -> MultimodalEmbeddings:
    """Encodes `inputs` for a batch of full sequences. The result is differentiable.

    Args:
        encoders: The model's encoders.
        tokens: Token ids, whose placeholders receive the embeddings in row-major order.
        inputs: The inputs, in that order within each modality.

    Raises:
        MoejaxError: If `tokens` does not have one placeholder for each embedding.
    """
    chunks_by_modality: dict[str, list[EncoderChunk]] = {}
    for multimodal_input in inputs:
        chunks_by_modality.setdefault(multimodal_input.modality, []).extend(multimodal_input.chunks)

    embeddings_by_placeholder = {}
    for modality, chunks in chunks_by_modality.items():
        encoder = encoders[modality]
        num_embeddings = sum(chunk.num_tokens for chunk in chunks)
        num_placeholders = (tokens == encoder.placeholder).sum()
        if not isinstance(num_placeholders, jax.core.Tracer) and num_placeholders != num_embeddings:
            raise MoejaxError(
                f"the {modality} needs {num_embeddings} placeholders "
                f"(token {encoder.placeholder}), and the tokens have {num_placeholders}"
            )
        embeddings_by_placeholder[encoder.placeholder] = [
            _encode_chunk(encoder, features, np.int32(num_tokens))[:num_tokens]
            for features, num_tokens in chunks
        ]
    return _scatter_embeddings(tokens, embeddings_by_placeholder)


@jax.jit
def _encode_chunk(
    encoder: Encoder, features: Array, num_tokens: Int[Array, ""]
) -> Float[Array, "max_tokens hidden_size"]:
    return encoder(features, num_tokens)


@jax.jit
def _scatter_embeddings(
    tokens: Int[Array, "batch seq_len"],
    embeddings_by_placeholder: dict[int, list[Float[Array, "_ hidden_size"]]],
) -> MultimodalEmbeddings:
    inputs_embeds: ArrayLike = 0
    for placeholder, embeddings in embeddings_by_placeholder.items():
        is_placeholder = tokens == placeholder
        row_indices = is_placeholder.cumsum().reshape(tokens.shape) - 1
        rows = jnp.concatenate(embeddings).at[row_indices].get(mode="fill")
        inputs_embeds = jnp.where(is_placeholder[..., None], rows, inputs_embeds)
    mask = jnp.isin(tokens, np.array(list(embeddings_by_placeholder)))
    return MultimodalEmbeddings(inputs_embeds, mask)
