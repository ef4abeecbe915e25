"""Measures how far a quantized model's predictions are from the original's."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.errors import MoejaxError
from moejax.generation.engine import Engine
from moejax.models.base import LanguageModel
from moejax.text.tokenizer import Tokenizer

type Windows = Int[np.ndarray, "num_windows seq_len"]

_MAX_WINDOW_LENGTH = 256  # tokens per forward pass
_MIN_WINDOW_LENGTH = 16


class LogitComparison(NamedTuple):
    """Means over the positions of one window. The divergence and the losses are in nats."""

    kl_divergence: Array
    reference_loss: Array
    loss: Array
    top_token_agreement: Array


def sample_text_windows(
    text: str, tokenizer: Tokenizer, num_tokens: int
) -> tuple[Windows, Windows]:
    """Returns two disjoint samples, each of at most `num_tokens`, spread evenly over `text`."""
    token_ids = np.array(tokenizer.vocabulary.encode_plain_text(text), np.int32)
    seq_len = min(_MAX_WINDOW_LENGTH, num_tokens, len(token_ids) // 2)
    if seq_len < _MIN_WINDOW_LENGTH:
        raise MoejaxError(
            f"calibration needs two samples of at least {_MIN_WINDOW_LENGTH} tokens, but the text "
            f"has {len(token_ids)} tokens and --tokens is {num_tokens}"
        )
    windows = token_ids[: len(token_ids) // seq_len * seq_len].reshape(-1, seq_len)
    num_selected = 2 * min(num_tokens // seq_len, len(windows) // 2)
    selected = windows[np.arange(num_selected) * len(windows) // num_selected]
    return selected[0::2], selected[1::2]


def generate_windows(model: LanguageModel, num_tokens: int) -> Windows:
    """Samples text from `model`, starting at random tokens, for use without calibration text."""
    config = model.config
    seq_len = min(_MAX_WINDOW_LENGTH // 2, num_tokens, config.max_position_embeddings)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(num_tokens // seq_len, 1))
    completions = Engine(model).generate(
        prompts, max_tokens=max(seq_len - 1, 1), temperature=1, seed=0, ignore_eos=True
    )
    return np.column_stack([prompts, [completion.tokens for completion in completions]])


@dataclasses.dataclass(frozen=True)
class ReferenceLogits:
    """The original model's logits, kept on the host so that one model is loaded at a time."""

    windows: Windows
    logits: list[np.ndarray]

    @classmethod
    def from_model(cls, model: LanguageModel, windows: Windows) -> Self:
        return cls(windows, [np.asarray(model(window[None])[0]) for window in windows])

    def compare_model(self, model: LanguageModel) -> dict[str, Any]:
        """Returns the KL divergence of `model` in nats per token, and both perplexities."""
        comparisons = [
            compare_logits(reference_logits, model(window[None])[0], window)
            for window, reference_logits in zip(self.windows, self.logits, strict=True)
        ]
        kl_divergence, reference_loss, loss, agreement = np.mean(comparisons, axis=0).tolist()
        return {
            "tokens": self.windows.size,
            "kl_divergence": kl_divergence,
            "perplexity_before": math.exp(reference_loss),
            "perplexity_after": math.exp(loss),
            "same_top_token": agreement,
        }


@jax.jit
def compare_logits(
    reference_logits: Float[Array, "seq_len vocab_size"],
    logits: Float[Array, "seq_len vocab_size"],
    token_ids: Int[Array, " seq_len"],
) -> LogitComparison:
    def compute_loss(logprobs: Array) -> Array:
        return -jnp.take_along_axis(logprobs[:-1], token_ids[1:, None], axis=1).mean()

    reference_logprobs = jax.nn.log_softmax(reference_logits)
    logprobs = jax.nn.log_softmax(logits)
    log_ratios = reference_logprobs - logprobs
    return LogitComparison(
        kl_divergence=(jnp.exp(reference_logprobs) * log_ratios).sum(axis=-1).mean(),
        reference_loss=compute_loss(reference_logprobs),
        loss=compute_loss(logprobs),
        top_token_agreement=(reference_logprobs.argmax(axis=-1) == logprobs.argmax(axis=-1)).mean(),
    )
