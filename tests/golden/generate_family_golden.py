"""Regenerates `tests/data/families`.

It needs torch, torchvision, transformers, peft and compressed-tensors.

python -m tests.golden.generate_family_golden
"""

import json
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers as hf
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from transformers.models.inkling.modeling_inkling import plan_out_scales

from tests.golden.generate_model_golden import TEXT_PROMPTS
from tests.support.cases import YARN
from tests.support.family_cases import (
    AUDIO_TOKEN_ID,
    BOS_TOKEN_ID,
    FAMILIES,
    FAMILIES_DIRECTORY,
    GOLDEN_POSITIONS,
    IMAGE_TOKEN_ID,
    NUM_NEW_TOKENS,
    PHI_REPOSITORY,
    VARIANTS,
    make_image,
    make_media_inputs,
    make_prompt,
)
from tests.support.writers import GGMLType, finish_gguf

COMMON = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": BOS_TOKEN_ID,
    "eos_token_id": 1,
}
MOE = COMMON | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
NORTH = COMMON | {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "num_experts": 4,
    "sliding_window": 5,
    "first_k_dense_replace": 1,
    "sliding_window_pattern": 2,
    "intermediate_size": 16,
    "prefix_dense_intermediate_size": 48,
    "rope_theta": 50000.0,
    "logit_scale": 0.5,
}
SIGMOID = {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "rms_norm_eps": 1e-6}
QWEN3 = COMMON | {"head_dim": 16, "rope_theta": 1e6}
QWEN3_MOE = QWEN3 | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
INKLING = COMMON | {
    "num_hidden_layers": 3,
    "head_dim": 8,
    "unpadded_vocab_size": 90,
    "d_rel": 4,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 4,
    "local_layer_ids": [0, 2],
    "sliding_window_size": 6,
    "rel_extent": 9,
    "log_scaling_n_floor": 16,
    "log_scaling_alpha": 0.5,
    "dense_mlp_idx": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "route_scale": 3.0,
    "logits_mup_width_multiplier": 0.5,
}
AUDIO_ENCODER = {
    "d_model": 24,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "downsample_hidden_size": 16,
    "output_dim": 32,
}
SIGLIP = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "patch_size": 14,
    "num_attention_heads": 2,
    "image_size": 42,
    "vision_use_head": False,
}
CONFIGS = {
    "gpt-oss": hf.GptOssConfig(**MOE, head_dim=16, sliding_window=5, rope_scaling=dict(YARN)),
    "granite": hf.GraniteMoeConfig(**MOE, residual_multiplier=0.5, attention_multiplier=0.3),
    "north": hf.Cohere2MoeConfig(**NORTH, **SIGMOID),
    "north-nvfp4": hf.Cohere2MoeConfig(**NORTH, **SIGMOID),
    "cohere2-defaults": hf.Cohere2MoeConfig(**NORTH),
    "qwen3": hf.Qwen3Config(**QWEN3, tie_word_embeddings=True),
    "qwen3-moe": hf.Qwen3MoeConfig(**QWEN3_MOE, norm_topk_prob=True),
    "qwen3-moe-mixed": hf.Qwen3MoeConfig(**QWEN3_MOE, mlp_only_layers=[0]),
    "qwen3-asr": hf.Qwen3ASRConfig(
        text_config=QWEN3, audio_config=AUDIO_ENCODER, audio_token_id=AUDIO_TOKEN_ID
    ),
    "phi": hf.PhiConfig(**COMMON | {"hidden_size": 40}, partial_rotary_factor=0.4),
    "inkling": hf.InklingConfig(
        text_config=INKLING,
        audio_config={"mel_vocab_size": 16},
        vision_config={"patch_size": 4, "n_layers": 3},
        mtp_config={"num_nextn_predict_layers": 3, "local_layer_ids": [0, 2]},
        image_token_id=IMAGE_TOKEN_ID,
        audio_token_id=AUDIO_TOKEN_ID,
    ),
}
MULTIMODAL_CLASSES = {
    "inkling": hf.InklingForConditionalGeneration,
    "qwen3-asr": hf.Qwen3ASRForConditionalGeneration,
}
# Replacements that are applied in order to the vision parameters' names. As in the authors' file,
# the first MLP projection is named "ffn_down".
VISION_GGUF_RENAMES = {
    "embeddings.patch_embedding": "patch_embd",
    "post_layernorm": "post_ln",
    "embeddings.position_embedding": "position_embd",
    "encoder.layers": "blk",
    "vision_encoder.": "v.",
    "layer_norm": "ln",
    "self_attn.": "attn_",
    "_proj": "",
    "mlp.fc1": "ffn_down",
    "mlp.fc2": "ffn_up",
}


def make_random_weight(name, template):
    """Returns random values with the shape and dtype of `template`.

    transformers initializes norms, biases and scales to 1 or 0, which would hide a mistake.
    """
    noise = torch.randn(template.shape)
    if template.ndim == 1:
        values = 0.3 * noise if "bias" in name or "sinks" in name else 1 + 0.2 * noise
    elif "rel_logits" in name or ("embed" in name and template.ndim == 2):
        values = 0.7 * noise
    else:
        fan_in = template[0].numel() if template.ndim == 4 else template.shape[-1]
        values = noise * fan_in**-0.5
    return values.bfloat16().to(template.dtype)


def randomize_weights(model):
    for name, weight in model.state_dict().items():
        weight.copy_(make_random_weight(name, weight))
    return model.eval()


def write_checkpoint(name, directory):
    """Saves a random model with transformers, and returns it as transformers loads it again."""
    config = CONFIGS[name]
    model_class = MULTIMODAL_CLASSES.get(name) or hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    randomize_weights(model_class(config)).bfloat16().save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    weights_file = directory / "model.safetensors"
    tensors = load_file(weights_file)
    if name == "inkling":
        save_file(tensors | make_mtp_tensors(tensors), weights_file, {"format": "pt"})
    if name == "north-nvfp4":
        quantized_tensors, dequantized_tensors = quantize_experts_to_nvfp4(tensors)
        save_file(dequantized_tensors, weights_file, {"format": "pt"})
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class.from_pretrained(directory, dtype=torch.float32, **options).eval()
    if name == "north-nvfp4":
        save_file(quantized_tensors, weights_file, {"format": "pt"})
        hf_config = json.loads((directory / "config.json").read_text())
        hf_config["quantization_config"] = {"format": "nvfp4-pack-quantized"}
        (directory / "config.json").write_text(json.dumps(hf_config, indent=2) + "\n")
    return model


def make_mtp_tensors(tensors):
    """Returns random MTP layers under the published names, because transformers saves none."""
    mtp_tensors = {}
    # Each MTP layer has the attention shapes of a local (0) or global (1) layer, and a dense MLP.
    for mtp_index, attention_index in enumerate([0, 1, 0]):
        shapes = {
            "embed_norm.weight": [32],
            "hidden_norm.weight": [32],
            "input_proj.weight": [32, 64],
        }
        for name, tensor in tensors.items():
            layer_index = attention_index if ".attn." in name else 0
            _, layer_prefix, suffix = name.partition(f"layers.{layer_index}.")
            if layer_prefix and "llm" in name:
                shapes[f"transformer_block.{suffix}"] = tensor.shape
        for name, shape in shapes.items():
            weight = make_random_weight(name, torch.empty(shape).bfloat16())
            mtp_tensors[f"model.mtp.layers.{mtp_index}.{name}"] = weight
    return mtp_tensors


def quantize_experts_to_nvfp4(tensors):
    """Returns `tensors` with NVFP4 experts, and with those experts dequantized.

    The quantized experts have zero biases, like the published checkpoint. compressed-tensors
    dequantizes only to bfloat16, so each global scale is a power of two, which makes that exact.
    """
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    quantized_tensors = {}
    dequantized_tensors = dict(tensors)
    for name, weight in tensors.items():
        if ".experts." not in name:
            quantized_tensors[name] = weight
            continue
        global_scale = 2.0 ** torch.randint(6, 11, [1])
        scale = weight.float().abs().reshape(len(weight), -1, 16).amax(-1) / 6 * global_scale
        state = {
            "weight": weight.float(),
            "weight_global_scale": global_scale,
            "weight_scale": scale.to(torch.float8_e4m3fn).float(),
        }
        parts = NVFP4PackedCompressor.compress(state, scheme)
        dequantized_tensors[name] = NVFP4PackedCompressor.decompress(dict(parts), scheme)["weight"]
        parts["bias"] = torch.zeros(len(weight), dtype=torch.bfloat16)
        for part_name, part in parts.items():
            quantized_tensors[name.removesuffix("weight") + part_name] = part
    return quantized_tensors, dequantized_tensors


class Moondream(torch.nn.Module):
    """transformers' Phi and SigLIP, connected as in the authors' code."""

    def __init__(self):
        super().__init__()
        sizes = COMMON | {"hidden_size": 256, "num_key_value_heads": 4, "intermediate_size": 32}
        self.text = hf.PhiForCausalLM(hf.PhiConfig(**sizes))
        self.vision_encoder = hf.SiglipVisionModel(hf.SiglipVisionConfig(**SIGLIP))
        gelu = torch.nn.GELU("tanh")
        self.mm = torch.nn.Sequential(torch.nn.Linear(24, 16), gelu, torch.nn.Linear(16, 256))

    def forward(self, input_ids, pixel_values):
        image_embeds = self.mm(self.vision_encoder(pixel_values).last_hidden_state)
        embeds = self.text.model.embed_tokens(input_ids)
        embeds = torch.cat([embeds[:, :1], image_embeds, embeds[:, 1 + image_embeds.shape[1] :]], 1)
        return self.text(inputs_embeds=embeds)

    def write_text_gguf(self, path):
        """Writes Q4_0 weights and a Q6_K head, and sets the model to their dequantized values."""
        config = self.text.config
        writer = gguf.GGUFWriter(path, "phi2")
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(2048)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(4)
        writer.add_head_count_kv(4)
        writer.add_layer_norm_eps(1e-5)
        writer.add_rope_dimension_count(32)
        writer.add_bos_token_id(BOS_TOKEN_ID)
        writer.add_eos_token_id(1)
        name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.PHI2, 2)
        fused_tensors = {}
        for name, parameter in self.text.named_parameters():
            values = parameter.numpy().copy()
            ggml_type = None
            if parameter.ndim == 2:
                is_head = "lm_head" in name
                ggml_type = GGMLType.Q6_K if is_head else GGMLType.Q4_0
                values = make_random_q6_k(96) if is_head else gguf.quantize(values, ggml_type)
                parameter.copy_(torch.tensor(gguf.dequantize(values, ggml_type)))
                parameter.requires_grad_(False)
            gguf_name = name_map.get_name(name, (".weight", ".bias"))
            for projection in "qkv":
                gguf_name = gguf_name.replace(f"attn_{projection}.", "attn_qkv.")
            _, parts = fused_tensors.setdefault(gguf_name, (ggml_type, []))
            parts.append(values)
        for gguf_name, (ggml_type, parts) in fused_tensors.items():
            writer.add_tensor(gguf_name, np.concatenate(parts), raw_dtype=ggml_type)
        finish_gguf(writer)

    def write_vision_gguf(self, path):
        """Writes the vision file with an unused last layer, as the authors' file has."""
        writer = gguf.GGUFWriter(path, "clip")
        writer.add_string("clip.projector_type", "mlp")
        writer.add_bool("clip.use_gelu", True)
        sizes = {
            "image_size": 42,
            "patch_size": 14,
            "embedding_length": 24,
            "block_count": 3,
            "feed_forward_length": 40,
            "attention.head_count": 2,
        }
        for key, size in sizes.items():
            writer.add_uint32(f"clip.vision.{key}", size)
        writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        for key in ("mean", "std"):
            writer.add_array(f"clip.vision.image_{key}", [0.5] * 3)
        for name, parameter in self.named_parameters():
            if name.startswith("text"):
                continue
            parameter.copy_(parameter.half())
            values = (parameter[None] if "position" in name else parameter).numpy()
            for substring, replacement in VISION_GGUF_RENAMES.items():
                name = name.replace(substring, replacement)
            for gguf_name in sorted({name, name.replace("blk.1.", "blk.2.")}):
                writer.add_tensor(gguf_name, values.astype("f2" if parameter.ndim > 1 else "f4"))
        finish_gguf(writer)


def make_random_q6_k(row_count):
    blocks = np.random.RandomState(0).randint(256, size=(row_count, 210)).astype(np.uint8)
    blocks[:, 208:] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks


def build_model_inputs(name):
    """Returns the family's prompt, and the model's keyword arguments for its image and audio."""
    media_inputs = make_media_inputs(name)
    audio_options = {"sampling_rate": 16000, "padding": True, "return_tensors": "pt"}
    if name == "moondream":
        image = Image.fromarray(make_image()).resize((42, 42), Image.Resampling.BICUBIC)
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        return make_prompt(num_image_tokens=9), {"pixel_values": pixels}
    if name == "qwen3-asr":
        extractor = hf.Qwen3ASRFeatureExtractor()
        features = extractor(media_inputs["audio"], return_attention_mask=True, **audio_options)
        return make_prompt(num_audio_tokens=122), {
            "input_features": features.input_features,
            "input_features_mask": features.attention_mask,
        }
    if name == "inkling":
        image_processor = hf.InklingImageProcessor(size={"height": 4, "width": 4})
        pixels = image_processor(Image.fromarray(make_image()), return_tensors="pt").pixel_values
        mel = hf.InklingFeatureExtractor()(media_inputs["audio"], **audio_options).input_features
        levels = (mel[..., None] - torch.linspace(-7, 2, 16)).abs().argmin(-1)
        prompt = make_prompt(num_image_tokens=len(pixels), num_audio_tokens=mel.shape[1])
        return prompt, {"pixel_values": pixels, "audio_input_ids": levels}
    return make_prompt(), {}


def compute_mtp_logits(model, token_ids, anchor_token, media_kwargs):
    """Runs each MTP layer over the full sequence, on the target's normalized embeddings."""
    mtp = MtpModel.from_pretrained(model).float().eval()
    decoder = model.model.language_model
    layer_inputs = []
    hook = decoder.layers[0].register_forward_pre_hook(
        lambda _, inputs: layer_inputs.append(inputs[0])
    )
    hidden_states = model.model(input_ids=token_ids, **media_kwargs).last_hidden_state
    hook.remove()
    [embeddings] = layer_inputs
    positions = torch.arange(token_ids.shape[1])[None]
    draft_logits = []
    for layer_index in range(3):
        embeddings = torch.cat([embeddings[:, 1:], decoder.embed_tokens(anchor_token)], 1)
        hidden_states = mtp.forward_layer(
            layer_index, hidden_states, positions, None, inputs_embeds=embeddings
        )
        draft_logits.append(mtp._project_to_logits(hidden_states[:, -1:]))
        anchor_token = draft_logits[-1].argmax(-1)
    return torch.cat(draft_logits, 1)[0].numpy()


def compute_golden_values(name, model):
    prompt, media_kwargs = build_model_inputs(name)
    prompt_ids = torch.tensor([prompt])
    sequence = prompt_ids
    for _ in range(NUM_NEW_TOKENS):
        next_token = model(input_ids=sequence, **media_kwargs).logits[:, -1:].argmax(-1)
        sequence = torch.cat([sequence, next_token], 1)
    with torch.enable_grad():
        logits = model(input_ids=prompt_ids, **media_kwargs).logits[0]
        torch.nn.functional.cross_entropy(logits[-21:-1], prompt_ids[0, -20:]).backward()
    gradients = {
        key: param.grad for key, param in model.named_parameters() if param.grad is not None
    }
    first_norm_key = next(key for key in gradients if "0.input_layer" in key)
    golden = {
        "prompt": prompt_ids[0].numpy(),
        "logits": logits.detach().numpy()[GOLDEN_POSITIONS],
        "greedy": sequence[0, -NUM_NEW_TOKENS:].numpy(),
        "first_norms_gradient": gradients[first_norm_key].numpy(),
        "gradients_norm": np.linalg.norm([gradient.norm() for gradient in gradients.values()]),
    }
    if name == "inkling":
        anchor_token = sequence[:, len(prompt), None]
        golden["guesses"] = compute_mtp_logits(model, prompt_ids, anchor_token, media_kwargs)
        golden["guesses_after_two"] = compute_mtp_logits(
            model, prompt_ids[:, -2:], anchor_token, {}
        )
        for sizes in [(2, 40, 4), (2, 40, 3), (2, 14, 2), (4, 36, 5), (2, 16, 3)]:
            golden[f"scales/{sizes}"] = plan_out_scales(*sizes, 3).numpy()
    return {f"{name}/{key}": value for key, value in golden.items()}


def write_qwen_tokenizer_golden():
    """Writes a tokenizer with no `tokenizer.json`, and the ids that transformers gives a text.

    Its merges cross digit and word boundaries, so they show whether pre-tokenization is applied.
    """
    text = "He'S 2024 cafe\u0301s,\n\n  <|audio_pad|>the <asr_text>the the 中文!\r\n"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.train_from_iterator([text, "2024 20 the"], 300, min_frequency=1, show_progress=False)
    added_tokens = [("<|endoftext|>", True), ("<|audio_pad|>", True), ("<asr_text>", False)]
    tokenizer_config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            token_id: {"content": token, "special": is_special, "normalized": False}
            for token_id, (token, is_special) in enumerate(added_tokens, tokenizer.get_vocab_size())
        },
    }
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_model(directory)
        Path(directory, "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        files = {path.name: path.read_text() for path in sorted(Path(directory).iterdir())}
        token_ids = hf.AutoTokenizer.from_pretrained(directory)(text).input_ids
    golden = {"files": files, "text": text, "ids": token_ids}
    (FAMILIES_DIRECTORY / "qwen2-tokenizer.json").write_text(json.dumps(golden) + "\n")


def write_pretrained_phi_golden():
    """Writes greedy tokens of Phi-1.5, from which moondream2's text model was trained."""
    model = hf.AutoModelForCausalLM.from_pretrained(PHI_REPOSITORY, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(PHI_REPOSITORY)
    cases = []
    for text in TEXT_PROMPTS.values():
        token_ids = tokenizer(text).input_ids
        [sequence] = model.generate(torch.tensor([token_ids]), max_new_tokens=24)
        greedy_tokens = sequence[len(token_ids) :].tolist()
        cases.append({"text": text, "ids": token_ids, "greedy": greedy_tokens})
    (FAMILIES_DIRECTORY / "phi-1_5.json").write_text(json.dumps(cases) + "\n")


@torch.no_grad()
def main():
    shutil.rmtree(FAMILIES_DIRECTORY, ignore_errors=True)
    golden = {}
    for name in FAMILIES + VARIANTS:
        torch.manual_seed(0)
        directory = FAMILIES_DIRECTORY / name
        directory.mkdir(parents=True)
        if name == "moondream":
            model = randomize_weights(Moondream())
            model.write_text_gguf(directory / "text.gguf")
            model.write_vision_gguf(directory / "mmproj.gguf")
        else:
            model = write_checkpoint(name, directory)
        golden |= compute_golden_values(name, model)
    np.savez_compressed(FAMILIES_DIRECTORY / "expected.npz", **golden)
    write_qwen_tokenizer_golden()
    write_pretrained_phi_golden()


if __name__ == "__main__":
    main()
