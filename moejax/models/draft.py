"""The interface of the networks that propose draft tokens for speculative decoding."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.layers.kv_cache import AttentionMetadata, LayerCache
from moejax.layers.linear import Linear

if TYPE_CHECKING:
    from moejax.models.base import LanguageModel


class DraftNetwork(nnx.Module):
    """Predicts a target model's next tokens, from a cache of the target's hidden states.

    Attributes:
        layers: The network's layers.
        lm_head: Its output projection, or None if it uses the target's.
        target_layer_ids: The target layers whose inputs it reads. The target's layer count
            selects the output of its last layer.
        num_draft_tokens: The number of tokens that one call proposes.
        block_size: The number of cache positions that one call writes.
        num_head_passes: The number of times that one call applies the LM head.
    """

    layers: nnx.List
    lm_head: Linear | None = None
    target_layer_ids: tuple[int, ...]
    num_draft_tokens: int
    block_size: int
    num_head_passes: int = 1

    def get_cache_spec(self) -> list[LayerCache]:
        """Returns the structure of each layer's cache, with a `CacheSpec` for each array."""
        raise NotImplementedError

    def update_cache(
        self,
        target: LanguageModel,
        target_hidden_states: Sequence[Float[Array, "batch seq_len hidden_size"]],
        metadata: AttentionMetadata,
        cache: Sequence[LayerCache],
    ) -> list[LayerCache]:
        """Writes the tokens that the target has just processed to the network's cache.

        Args:
            target: The target model.
            target_hidden_states: The input of each layer in `target_layer_ids`.
            metadata: The pages and positions of each row.
            cache: The cache of each of the network's layers.

        Returns:
            The updated cache.
        """
        raise NotImplementedError

    def __call__(
        self,
        target: LanguageModel,
        anchor_tokens: Int[Array, "dp_size num_rows"],
        metadata: AttentionMetadata,
        cache: Sequence[LayerCache],
    ) -> tuple[
        Float[Array, "dp_size num_rows num_draft_tokens draft_vocab_size"], list[LayerCache]
    ]:
        """Computes the logits of the tokens that follow `anchor_tokens`.

        Args:
            target: The target model.
            anchor_tokens: Each row's latest token, which the target has sampled but not processed.
            metadata: The same for rows of `block_size` tokens each, which start at the anchors.
            cache: The cache of each of the network's layers.

        Returns:
            The logits over the draft vocabulary, and the updated cache.
        """
        raise NotImplementedError

    def to_target_ids(self, draft_token_ids: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Maps token ids from the draft vocabulary to the target's."""
        return draft_token_ids
