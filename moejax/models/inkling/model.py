"""Inkling: one decoder for text, images and audio, with optional multi-token prediction layers."""

import dataclasses
import functools

from moejax.checkpoint.weight_map import StoredWeightSpec, WeightMap
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder
from moejax.layers.linear import Embedding
from moejax.layers.norm import RmsNorm
from moejax.models.base import LanguageModel
from moejax.models.inkling.config import InklingConfig
from moejax.models.inkling.decoder_layer import InklingDecoderLayer
from moejax.models.inkling.encoders import MAX_VISION_STAGES, AudioEncoder, VisionEncoder
from moejax.models.inkling.mtp import MultiTokenPrediction


def _build_gated_mlp_names(path: str, *, gate_up: str, down: str) -> dict[str, StoredWeightSpec]:
    """Returns the names of the MLP at `path`, whose gate and up outputs are stored interleaved."""
    gate_up_spec = StoredWeightSpec(gate_up, interleaved=True)
    return {
        f"{path}/gate_proj/kernel": gate_up_spec,
        f"{path}/up_proj/kernel": gate_up_spec,
        f"{path}/down_proj/kernel": StoredWeightSpec(down),
    }


_LAYER_NAMES = {
    "input_layernorm": StoredWeightSpec("attn_norm"),
    "post_attention_layernorm": StoredWeightSpec("mlp_norm"),
    "self_attn/q_proj": StoredWeightSpec("attn.wq_du"),
    "self_attn/k_proj": StoredWeightSpec("attn.wk_dv"),
    "self_attn/v_proj": StoredWeightSpec("attn.wv_dv"),
    "self_attn/r_proj": StoredWeightSpec("attn.wr_du"),
    "self_attn/o_proj": StoredWeightSpec("attn.wo_ud"),
    "self_attn/by_age": StoredWeightSpec("attn.rel_logits_proj.proj"),
    "self_attn/q_norm": StoredWeightSpec("attn.q_norm"),
    "self_attn/k_norm": StoredWeightSpec("attn.k_norm"),
    "self_attn/k_sconv": StoredWeightSpec("attn.k_sconv"),
    "self_attn/v_sconv": StoredWeightSpec("attn.v_sconv"),
    "mlp/router": StoredWeightSpec("mlp.gate"),
    "mlp/ranking_bias": StoredWeightSpec("mlp.gate.bias"),
    "mlp/router_scale": StoredWeightSpec("mlp.gate.global_scale"),
    **_build_gated_mlp_names("mlp", gate_up="mlp.w13_dn.weight", down="mlp.w2_md.weight"),
    **_build_gated_mlp_names(
        "mlp/experts", gate_up="mlp.experts.w13_weight", down="mlp.experts.w2_weight"
    ),
    **_build_gated_mlp_names(
        "mlp/shared_experts",
        gate_up="mlp.shared_experts.shared_w13_weight",
        down="mlp.shared_experts.shared_w2_weight",
    ),
}
_TOP_LEVEL_NAMES = {
    "model/embed_tokens": "model.llm.embed",
    "model/embed_norm": "model.llm.embed_norm",
    "model/norm": "model.llm.norm",
    "lm_head": "model.llm.unembed",
    "audio/encoder": "model.audio.encoder",
    "audio/final_norm": "model.audio.final_norm",
    "vision/final_norm": "model.visual.final_norm",
    **{
        f"vision/{module_type}s/{stage}": f"model.visual.layers.{module_type}_{stage}"
        for module_type in ("linear", "norm")
        for stage in range(MAX_VISION_STAGES)
    },
}
_MTP_LAYER_NAMES = {
    f"transformer_block/{path}": dataclasses.replace(spec, name=f"transformer_block.{spec.name}")
    for path, spec in _LAYER_NAMES.items()
}


class Inkling(LanguageModel):
    """The Inkling model."""

    config_class = InklingConfig
    weight_maps = {
        "transformers": WeightMap(
            _TOP_LEVEL_NAMES | _LAYER_NAMES,
            layers="model.llm.layers",
            parts={"mtp": WeightMap(_MTP_LAYER_NAMES, layers="model.mtp.layers")},
        ),
        "mlx": WeightMap(),
    }
    peft_module_renames = {"model.layers": "model.language_model.layers", ".router.": ".gate."}

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        make_norm = functools.partial(RmsNorm, config.hidden_size, config.rms_norm_eps, context)
        layers = [
            InklingDecoderLayer(
                config,
                context,
                is_local=config.is_local_layer(index),
                is_dense=config.is_dense_layer(index),
            )
            for index in range(config.num_hidden_layers)
        ]
        embedding = Embedding(config.vocab_size, config.hidden_size, context)
        super().__init__(
            config,
            context,
            Decoder(layers, embedding, make_norm(), embedding_norm=make_norm()),
            logit_scale=1 / config.logits_mup_width_multiplier,
            vision=VisionEncoder(config, context),
            audio=AudioEncoder(config, context),
            mtp=MultiTokenPrediction(config, context) if config.num_mtp_layers else None,
        )
