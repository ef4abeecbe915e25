"""Mixture-of-experts language models in JAX and Flax NNX."""

# Lazy, so that `moejax --help` does not wait for JAX.
lazy from moejax import plots
lazy from moejax.errors import MoejaxError
lazy from moejax.generation.engine import Engine
lazy from moejax.generation.outputs import Completion, Logprob, PhaseStatistics, Piece, Statistics
lazy from moejax.loading.abstract import abstract_model
lazy from moejax.loading.load import load, random_model
lazy from moejax.lora.inject import add_lora
lazy from moejax.lora.merge import merge_lora
lazy from moejax.models.base import LanguageModel
lazy from moejax.models.cohere2_moe import Cohere2MoeConfig
lazy from moejax.models.config import Config
lazy from moejax.models.gpt_oss import GptOssConfig
lazy from moejax.models.granite import GraniteMoeConfig
lazy from moejax.models.inkling.config import InklingConfig
lazy from moejax.models.moondream.model import PhiConfig
lazy from moejax.models.qwen3 import Qwen3Config, Qwen3MoeConfig
lazy from moejax.models.qwen3_asr.model import Qwen3AsrConfig
lazy from moejax.probing.interventions import force_experts, mask_experts, patch, steer
lazy from moejax.probing.trace import Trace, trace
lazy from moejax.saving.adapter import save_adapter
lazy from moejax.saving.save import save
lazy from moejax.text.conversation import ToolCall
lazy from moejax.text.tokenizer import Tokenizer
lazy from moejax.tuning.batches import Batch, Batches, Example
lazy from moejax.tuning.examples import read_examples
lazy from moejax.tuning.loss import token_logprobs
lazy from moejax.tuning.run import Losses, finetune
lazy from moejax.tuning.trainer import Trainer

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Batches",
    "Cohere2MoeConfig",
    "Completion",
    "Config",
    "Engine",
    "Example",
    "GptOssConfig",
    "GraniteMoeConfig",
    "InklingConfig",
    "LanguageModel",
    "Logprob",
    "Losses",
    "MoejaxError",
    "PhaseStatistics",
    "PhiConfig",
    "Piece",
    "Qwen3AsrConfig",
    "Qwen3Config",
    "Qwen3MoeConfig",
    "Statistics",
    "Tokenizer",
    "ToolCall",
    "Trace",
    "Trainer",
    "abstract_model",
    "add_lora",
    "finetune",
    "force_experts",
    "load",
    "mask_experts",
    "merge_lora",
    "patch",
    "plots",
    "random_model",
    "read_examples",
    "save",
    "save_adapter",
    "steer",
    "token_logprobs",
    "trace",
]
