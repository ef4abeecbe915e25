"""The weight names that most families share in other libraries."""

from moejax.checkpoint.weight_map import WeightMap

GGUF_NAMES = {
    "model/embed_tokens": "token_embd",
    "model/norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn/q_proj": "attn_q",
    "self_attn/k_proj": "attn_k",
    "self_attn/v_proj": "attn_v",
    "self_attn/o_proj": "attn_output",
    "mlp/router": "ffn_gate_inp",
    "mlp/experts/gate_proj": "ffn_gate_exps",
    "mlp/experts/up_proj": "ffn_up_exps",
    "mlp/experts/down_proj": "ffn_down_exps",
    "mlp/gate_proj": "ffn_gate",
    "mlp/up_proj": "ffn_up",
    "mlp/down_proj": "ffn_down",
}

# transformers fuses the experts in memory, and by default saves a tensor for each expert.
MOE_WEIGHT_MAPS = {
    "transformers": WeightMap(
        {
            "mlp/router": "mlp.gate",
            "mlp/experts/gate_proj/kernel": "mlp.experts.gate_up_proj",
            "mlp/experts/up_proj/kernel": "mlp.experts.gate_up_proj",
            "mlp/experts/down_proj/kernel": "mlp.experts.down_proj",
        }
    ),
    "per-expert": WeightMap({"mlp/router": "mlp.gate"}),
    "mlx": WeightMap(
        {
            "mlp/router": "mlp.gate",
            "mlp/experts/gate_proj": "mlp.switch_mlp.gate_proj",
            "mlp/experts/up_proj": "mlp.switch_mlp.up_proj",
            "mlp/experts/down_proj": "mlp.switch_mlp.down_proj",
        }
    ),
}
