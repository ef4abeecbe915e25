"""Small random DFlash draft models in both published layouts, written without moejax."""

import copy
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.cases import YARN, make_prompts, write_case

PROMPT = make_prompts("square")[0].tolist()
ANCHOR_TOKEN_ID = 17

_LAYER_CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
}
_SLIDING_WINDOW_CONFIG = {
    "use_sliding_window": True,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000},
}
_SPECULATORS_CONFIG = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": _LAYER_CONFIG | _SLIDING_WINDOW_CONFIG,
    "aux_hidden_state_layer_ids": [0, 2, 3],
    "draft_vocab_size": 40,
    "block_size": 5,
    "mask_token_id": 95,
}
# The names are also keys in tests/data/drafts.npz.
DRAFT_CONFIGS = {
    "reduced": _SPECULATORS_CONFIG,
    "both-ways": {
        **_SPECULATORS_CONFIG,
        "draft_vocab_size": 96,
        "sliding_window_non_causal": True,
        "sample_from_anchor": True,
    },
    "z-lab": {
        **_LAYER_CONFIG,
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_scaling": YARN,
        "block_size": 8,
        "max_position_embeddings": 131072,
        "num_target_layers": 4,
        "dflash_config": {"target_layer_ids": [0, 2], "mask_token_id": 90},
    },
}


def write_target(directory):
    return write_case("square", directory, num_hidden_layers=4)


def write_draft(name, directory, hidden_size=64):
    """Writes the draft model `name`. The golden values depend on the order of the random draws."""
    config = copy.deepcopy(DRAFT_CONFIGS[name])
    config.get("transformer_layer_config", config)["hidden_size"] = hidden_size
    target_layer_ids = (
        config.get("aux_hidden_state_layer_ids") or config["dflash_config"]["target_layer_ids"]
    )
    rng = np.random.RandomState(3)
    tensors = {}

    def add_tensor(key, *shape, std, mean=0.0):
        tensors[key] = rng.normal(mean, std, shape).astype(ml_dtypes.bfloat16)

    def add_linear(prefix, out_features, in_features, bias=False):
        add_tensor(f"{prefix}.weight", out_features, in_features, std=in_features**-0.5)
        if bias:
            add_tensor(f"{prefix}.bias", out_features, std=0.5)

    add_linear("fc", hidden_size, hidden_size * len(target_layer_ids))
    norm_sizes = {"hidden_norm": hidden_size, "norm": hidden_size}
    attention_bias = config.get("attention_bias")
    for layer in ("layers.0", "layers.1"):
        add_linear(f"{layer}.self_attn.q_proj", 32, hidden_size, attention_bias)
        add_linear(f"{layer}.self_attn.k_proj", 16, hidden_size, attention_bias)
        add_linear(f"{layer}.self_attn.v_proj", 16, hidden_size, attention_bias)
        add_linear(f"{layer}.self_attn.o_proj", hidden_size, 32, attention_bias)
        add_linear(f"{layer}.mlp.gate_proj", 48, hidden_size)
        add_linear(f"{layer}.mlp.up_proj", 48, hidden_size)
        add_linear(f"{layer}.mlp.down_proj", hidden_size, 48)
        norm_sizes[f"{layer}.input_layernorm"] = hidden_size
        norm_sizes[f"{layer}.post_attention_layernorm"] = hidden_size
        norm_sizes[f"{layer}.self_attn.q_norm"] = 8
        norm_sizes[f"{layer}.self_attn.k_norm"] = 8
    for prefix, size in norm_sizes.items():
        add_tensor(f"{prefix}.weight", size, std=0.2, mean=1)
    if name == "reduced":
        add_tensor("embed_tokens.weight", 96, hidden_size, std=1)
        add_linear("lm_head", 40, hidden_size)
        target_ids = np.sort(rng.permutation(96)[:40])
        tensors["d2t"] = target_ids - np.arange(40)
        tensors["t2d"] = np.isin(np.arange(96), target_ids)

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
