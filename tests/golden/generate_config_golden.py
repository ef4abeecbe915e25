"""Regenerates `tests/data/config_keys.npz`.

It needs torch, torchvision, transformers and z-lab's DFlash.

python -m tests.golden.generate_config_golden PATH/TO/z-lab/dflash/dflash/model.py
"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.activations import ACT2FN
from transformers.models.inkling.image_processing_inkling import get_rescaled_size
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from tests.support.config_cases import (
    ACTIVATION_INPUTS,
    DMEL_RANGE,
    DRAFT_CASES,
    GOLDEN_FILE,
    RESCALE_CASES,
    ROPE_CASES,
    read_family_config,
)
from tests.support.draft_cases import (
    ANCHOR_TOKEN_ID,
    DRAFT_CONFIGS,
    PROMPT,
    write_draft,
    write_target,
)
from tests.support.family_cases import make_image, make_media_inputs


def compute_rope():
    for name, (_, parameters) in ROPE_CASES.items():
        hf_config = read_family_config("qwen3") | {"rope_parameters": dict(parameters)}
        embedding = Qwen3RotaryEmbedding(transformers.Qwen3Config(**hf_config))
        yield f"rope/{name}/frequencies", embedding.inv_freq.numpy()
        yield f"rope/{name}/amplitude", embedding.attention_scaling


def compute_activations():
    for name in ("gelu_pytorch_tanh", "quick_gelu", "silu"):
        yield f"activation/{name}", ACT2FN[name](torch.tensor(ACTIVATION_INPUTS)).numpy()


def compute_inkling_features():
    audio = make_media_inputs("inkling")["audio"]
    mel = transformers.InklingFeatureExtractor()(audio, sampling_rate=16000).input_features
    bin_centers = torch.linspace(*DMEL_RANGE.values(), 16)
    processor = SimpleNamespace(bin_centers=bin_centers, **DMEL_RANGE)
    levels = transformers.InklingProcessor._extract_dmel_bins(processor, torch.as_tensor(mel))
    yield "dmel_levels", levels[0].numpy()
    height, width, _ = make_image().shape
    yield "rescaled_sizes", [get_rescaled_size(height, width, *case) for case in RESCALE_CASES]


def compute_draft_logits(source_file, directory):
    spec = importlib.util.spec_from_file_location("dflash_model", source_file)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    target_directory = write_target(directory / "target")
    target = transformers.AutoModelForCausalLM.from_pretrained(target_directory, **options).float()
    hidden_states = target(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    weights = load_file(write_draft("z-lab", directory / "draft") / "model.safetensors")
    for name, changes in DRAFT_CASES.items():
        config = transformers.Qwen3Config(
            **DRAFT_CONFIGS["z-lab"] | changes, attn_implementation="sdpa"
        )
        draft = module.DFlashDraftModel(config).float().eval()
        draft.load_state_dict(weights)
        block = torch.tensor([[ANCHOR_TOKEN_ID] + [draft.mask_token_id] * (draft.block_size - 1)])
        draft_states = draft(
            position_ids=torch.arange(len(PROMPT) + draft.block_size)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=module.extract_context_feature(hidden_states, draft.target_layer_ids),
        )
        yield f"draft/{name}", target.lm_head(draft_states)[0, 1:].numpy()


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary_directory:
        np.savez_compressed(
            GOLDEN_FILE,
            **dict(compute_rope()),
            **dict(compute_activations()),
            **dict(compute_inkling_features()),
            **dict(compute_draft_logits(sys.argv[1], Path(temporary_directory))),
        )
