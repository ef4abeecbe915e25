"""Regenerates the draft models' expected logits. It needs torch, transformers and speculators 0.9.

python -m tests.golden.generate_draft_golden
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from speculators.convert.dflash.converter import DFlashConverter
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

from tests.support.cases import DATA_DIRECTORY
from tests.support.draft_cases import (
    ANCHOR_TOKEN_ID,
    DRAFT_CONFIGS,
    PROMPT,
    write_draft,
    write_target,
)


def compute_draft_block(name, scratch_directory):
    """Returns the logits and the tokens of the block that follows the prompt and the anchor."""
    target_directory = write_target(scratch_directory / "target")
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    target = transformers.AutoModelForCausalLM.from_pretrained(target_directory, **options).float()
    if name == "z-lab":  # the library has its own converter for that layout
        config = DFlashConverter()._build_config(DRAFT_CONFIGS[name], str(target_directory), None)
    else:
        config = DFlashSpeculatorConfig(**DRAFT_CONFIGS[name])
    config.transformer_layer_config._attn_implementation = "eager"
    draft = DFlashDraftModel(config).float()
    target_weights = {
        "embed_tokens.weight": target.model.embed_tokens.weight,
        "lm_head.weight": target.lm_head.weight,
    }
    draft_weights = load_file(write_draft(name, scratch_directory / name) / "model.safetensors")
    load_result = draft.load_state_dict(target_weights | draft_weights, strict=False)
    assert not load_result.unexpected_keys
    assert all("verifier" in key for key in load_result.missing_keys)

    # The library trains on whole sequences, so the block needs later tokens, which it must mask.
    token_ids = torch.tensor([[*PROMPT, ANCHOR_TOKEN_ID, *range(20)]])
    hidden_states = target(token_ids, output_hidden_states=True).hidden_states
    features = torch.cat([hidden_states[index] for index in config.aux_hidden_state_layer_ids], -1)
    anchor_mask = (torch.arange(token_ids.shape[1]) == len(PROMPT))[None].long()
    outputs = draft._backbone_forward(
        features,
        token_ids,
        anchor_mask,
        hidden_states[-1],
        torch.zeros_like(token_ids),
        max_anchors=1,
    )
    first_position = 0 if config.sample_from_anchor else 1
    logits = outputs[1][0, first_position:]
    draft_ids = logits.argmax(dim=-1)
    target_ids = draft_ids + draft.d2t[draft_ids] if draft.use_draft_vocab else draft_ids
    return {f"{name}/logits": logits.numpy(), f"{name}/tokens": target_ids.numpy()}


def main():
    arrays = {}
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch_directory:
        for name in DRAFT_CONFIGS:
            arrays |= compute_draft_block(name, Path(scratch_directory))
    np.savez(DATA_DIRECTORY / "drafts.npz", **arrays)


if __name__ == "__main__":
    main()
