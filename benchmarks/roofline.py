"""The minimum time of a step, from its memory traffic and its arithmetic."""

import dataclasses
import math

import numpy as np

from moejax.loading.memory import estimate_decode_step_bytes
from moejax.models.base import LanguageModel
from moejax.utils.pytree import get_variables


@dataclasses.dataclass(frozen=True)
class Roofline:
    model: LanguageModel
    bytes_per_second: float
    flops_per_second: float

    def estimate_step_seconds(
        self, *, active_expert_count: float, batch_size: int, query_len: int, context_len: int
    ) -> float:
        """Returns the longer of the times to read a step's weights and to multiply by them."""
        step_bytes = estimate_decode_step_bytes(self.model, active_expert_count)
        step_flops = batch_size * count_step_flops(self.model, query_len, context_len)
        return max(step_bytes / self.bytes_per_second, step_flops / self.flops_per_second)


def count_step_flops(model: LanguageModel, query_len: int, context_len: int) -> int:
    """Counts the operations for `query_len` tokens of one sequence, with logits for the last."""
    config = model.config
    product_count = config.hidden_size * config.vocab_size
    for layer in model.model.layers:
        for variable in get_variables(layer).values():
            shape = variable.shape
            is_expert_stack = variable.axes[0] == "experts"
            if is_expert_stack and len(shape) == 3:
                product_count += query_len * config.num_experts_per_tok * math.prod(shape[1:])
            elif not is_expert_stack and len(shape) > 1:
                product_count += query_len * math.prod(shape)
        max_key_count = layer.self_attn.window or context_len + query_len
        key_counts = np.minimum(context_len + 1 + np.arange(query_len), max_key_count)
        product_count += 2 * int(key_counts.sum()) * config.num_attention_heads * config.head_dim
    return 2 * product_count
