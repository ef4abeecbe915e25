"""Small random checkpoints in Hugging Face's layout, written without using moejax.

`tests/golden/generate_model_golden.py` runs transformers on the same files, and stores its results
in `tests/data`.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
TINY_DIRECTORY = DATA_DIRECTORY / "gpt-oss-tiny"
GRANITE_REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
FULL_QUANTIZATION_PLAN = (
    "experts=W3/g32/asym attention=W5/g16/sym embed=W8 lm_head=W6/g32 router=W8/g32/sym"
)

YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_COMMON_CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
}
_GPT_OSS_CONFIG = {
    **_COMMON_CONFIG,
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": 8,
    "rope_theta": 150000,
    "rope_scaling": YARN,
}
CASES = {
    "square": _GPT_OSS_CONFIG,
    "odd": {
        **_GPT_OSS_CONFIG,
        "vocab_size": 101,
        "hidden_size": 71,
        "intermediate_size": 40,
        "head_dim": 10,
        "num_attention_heads": 24,
        "num_key_value_heads": 3,
        "num_experts_per_tok": 3,
        "sliding_window": 5,
        "rope_scaling": YARN | {"truncate": True},
    },
    "mxfp4": {
        **_GPT_OSS_CONFIG,
        "intermediate_size": 96,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "eight-kv-heads": _GPT_OSS_CONFIG | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "long": _GPT_OSS_CONFIG | {"head_dim": 64, "sliding_window": 128},
    "granite": {
        **_COMMON_CONFIG,
        "model_type": "granitemoe",
        "vocab_size": 99,
        "intermediate_size": 32,
        "rope_theta": 1.5e6,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}
GRADIENT_CASES = ["odd", "mxfp4", "granite"]  # the cases that have golden gradients
CONVERSATION = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "4."},
    {"role": "user", "content": "Und 三 + 三? 🙂"},
]


def make_prompts(name, seed=0):
    """Returns token ids for a case."""
    shape = (1, 1020) if name == "long" else (2, 37)
    return np.random.RandomState(seed).randint(CASES[name]["vocab_size"], size=shape)


def make_loss_mask(name):
    return np.random.RandomState(1).rand(*make_prompts(name).shape) < 0.7


def subsample_array(array):
    """Returns every 37th element of a large array, or all elements of a small one."""
    step = 1 if array.size < 300 else 37
    return array.ravel()[::step]


def write_case(name, directory, seed=0, **config_overrides):
    """Writes the checkpoint of `CASES[name]` to `directory`, and returns `directory`."""
    config = CASES[name] | config_overrides
    rng = np.random.RandomState(seed)  # numpy keeps this generator's stream stable
    vocab_size = config["vocab_size"]
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    num_heads = config["num_attention_heads"]
    num_kv_heads = config["num_key_value_heads"]
    num_experts = config["num_local_experts"]
    head_dim = config.get("head_dim", hidden_size // num_heads)
    is_granite = config["model_type"] == "granitemoe"
    tensors = {}

    def add_normal(key, *shape, std, mean=0.0):
        tensors[key] = rng.normal(mean, std, shape).astype(ml_dtypes.bfloat16)

    def add_linear(key, out_features, in_features):
        add_normal(f"{key}.weight", out_features, in_features, std=in_features**-0.5)
        if not is_granite:
            add_normal(f"{key}.bias", out_features, std=0.5)

    def add_experts(key, in_features, out_features, gain):
        add_normal(f"{key}_bias", num_experts, out_features, std=0.5)
        if "quantization_config" not in config:
            add_normal(key, num_experts, in_features, out_features, std=gain * in_features**-0.5)
            return
        scales_shape = (num_experts, out_features, in_features // 32)
        min_exponent = 123 if gain > 1 else 118
        tensors[f"{key}_blocks"] = rng.randint(256, size=(*scales_shape, 16)).astype(np.uint8)
        exponents = rng.randint(min_exponent, min_exponent + 3, size=scales_shape)
        tensors[f"{key}_scales"] = exponents.astype(np.uint8)

    add_normal("model.embed_tokens.weight", vocab_size, hidden_size, std=0.02 if is_granite else 1)
    add_normal("model.norm.weight", hidden_size, std=0.2, mean=30 if is_granite else 1)
    if not is_granite:
        add_normal("lm_head.weight", vocab_size, hidden_size, std=0.3)
    for layer_index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{layer_index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            add_normal(f"{layer}.{norm}.weight", hidden_size, std=0.2, mean=1)
        add_linear(f"{layer}.self_attn.q_proj", num_heads * head_dim, hidden_size)
        add_linear(f"{layer}.self_attn.k_proj", num_kv_heads * head_dim, hidden_size)
        add_linear(f"{layer}.self_attn.v_proj", num_kv_heads * head_dim, hidden_size)
        add_linear(f"{layer}.self_attn.o_proj", hidden_size, num_heads * head_dim)
        if is_granite:
            moe = f"{layer}.block_sparse_moe"
            gate_up_shape = (num_experts, 2 * intermediate_size, hidden_size)
            down_shape = (num_experts, hidden_size, intermediate_size)
            add_linear(f"{moe}.router.layer", num_experts, hidden_size)
            add_normal(f"{moe}.input_linear.weight", *gate_up_shape, std=0.3)
            add_normal(f"{moe}.output_linear.weight", *down_shape, std=0.2)
        else:
            experts = f"{layer}.mlp.experts"
            add_normal(f"{layer}.self_attn.sinks", num_heads, std=3)
            add_linear(f"{layer}.mlp.router", num_experts, hidden_size)
            add_experts(f"{experts}.gate_up_proj", hidden_size, 2 * intermediate_size, gain=4)
            add_experts(f"{experts}.down_proj", intermediate_size, hidden_size, gain=0.2)

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
