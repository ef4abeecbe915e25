"""Regenerates the expected values of `tests/support/cases.py`.

It needs torch, transformers, accelerate and peft.

python -m tests.golden.generate_model_golden
"""

import collections
import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.cases import (
    CASES,
    CONVERSATION,
    DATA_DIRECTORY,
    GRADIENT_CASES,
    GRANITE_REPOSITORY,
    TINY_DIRECTORY,
    make_loss_mask,
    make_prompts,
    subsample_array,
    write_case,
)

TEXT_PROMPTS = {
    "code": 'def merge_sort(items):\n    """Returns a sorted copy of items."""\n',
    "prose": "The lighthouse keeper had not seen a ship in forty days, and",
    "chinese": "中国的首都是北京。日本的首都是",
    "russian": "Столица Франции — Париж. Этот город известен",
}


def load_reference_model(source, dtype=torch.float32):
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    if "mxfp4" in str(source):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **options).eval()
    return model.float() if dtype == torch.float32 else model


def compute_logits(model, token_ids):
    return model(torch.tensor(token_ids)).logits.float().numpy()


def generate_greedy_tokens(model, token_ids, num_tokens):
    """Returns the next `num_tokens` greedy tokens, with no KV cache and no stop token."""
    for _ in range(num_tokens):
        next_tokens = compute_logits(model, token_ids)[:, -1:].argmax(-1)
        token_ids = np.concatenate([token_ids, next_tokens], axis=1)
    return token_ids[:, -num_tokens:]


def compute_bfloat16_error(source, token_ids, float32_logits):
    bfloat16_logits = compute_logits(load_reference_model(source, torch.bfloat16), token_ids)
    return np.median(np.abs(bfloat16_logits - float32_logits))


def write_logits_golden(work_directory):
    golden = {}
    for name in CASES:
        model = load_reference_model(write_case(name, work_directory / name))
        token_ids = make_prompts(name)
        golden[f"{name}/logits"] = compute_logits(model, token_ids)[:, -37:]
        golden[f"{name}/greedy"] = generate_greedy_tokens(model, token_ids, 12)
    for seed in range(5):
        source = write_case("square", work_directory / str(seed), seed)
        token_ids = make_prompts("square", seed)
        logits = compute_logits(load_reference_model(source), token_ids)
        golden[f"seed{seed}/logits"] = logits
        golden[f"seed{seed}/bfloat16_error"] = compute_bfloat16_error(source, token_ids, logits)

    tiny_golden = np.load(TINY_DIRECTORY / "expected.npz")
    golden["tiny/bfloat16_error"] = compute_bfloat16_error(
        TINY_DIRECTORY / "hf", tiny_golden["input_ids"], tiny_golden["logits"]
    )
    golden["yarn"] = ROPE_INIT_FUNCTIONS["yarn"](transformers.GptOssConfig(), "cpu")[0].numpy()

    blocks = torch.arange(256, dtype=torch.uint8).reshape(1, 8, 2, 16)
    scales = torch.arange(119, 135, dtype=torch.uint8).reshape(1, 8, 2)
    golden["every_mxfp4_byte"] = convert_moe_packed_tensors(blocks, scales).float().numpy()
    np.savez_compressed(DATA_DIRECTORY / "transformers.npz", **golden)


def write_intermediates_golden(work_directory):
    model = load_reference_model(write_case("odd", work_directory / "odd"))
    token_ids = torch.tensor(make_prompts("odd")[:, :13])
    intermediates = collections.defaultdict(list)

    def capture_outputs(module, *names):
        def record_outputs(_module, _inputs, outputs):
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            for name, output in zip(names, outputs, strict=False):
                if output.ndim == 2:
                    output = output.reshape(*token_ids.shape, -1)
                intermediates[name].append(output)

        module.register_forward_hook(record_outputs)

    for layer in model.model.layers:
        capture_outputs(layer, "residual")
        capture_outputs(layer.self_attn, "attention_output", "attention")
        capture_outputs(layer.mlp, "experts_output")
        capture_outputs(layer.mlp.router, "router_logits", "weights", "experts")
    model(token_ids)
    golden = {name: torch.stack(outputs).numpy() for name, outputs in intermediates.items()}
    np.savez_compressed(DATA_DIRECTORY / "intermediates.npz", **golden)


def write_gradients_golden(work_directory):
    """Writes the mean masked loss, and subsamples of its gradients for weights and for a LoRA."""
    golden = {}
    for name in GRADIENT_CASES:
        source = write_case(name, work_directory / name)
        token_ids = torch.tensor(make_prompts(name))
        labels = torch.where(torch.tensor(make_loss_mask(name)), token_ids, -100)
        model = load_reference_model(source)
        loss = model(token_ids, labels=labels).loss
        loss.backward()
        golden[f"{name}/loss"] = loss.item()
        if name != "mxfp4":
            # Saving the gradients as weights gives them the checkpoint's names and layouts.
            for parameter in model.parameters():
                parameter.data = parameter.grad
            model.save_pretrained(work_directory / "gradients")
            gradients = load_file(work_directory / "gradients" / "model.safetensors")
            for key, gradient in gradients.items():
                golden[f"{name}/{key}"] = subsample_array(gradient)

        model, lora_params = write_random_adapter(source, DATA_DIRECTORY / "peft" / name)
        outputs = model(token_ids, labels=labels)
        outputs.loss.backward()
        golden[f"{name}/adapted_logits"] = outputs.logits[:, -4:].detach().numpy()
        for key, parameter in lora_params.items():
            golden[f"{name}/{key.replace('.default', '')}"] = subsample_array(
                parameter.grad.numpy()
            )
    np.savez_compressed(DATA_DIRECTORY / "gradients.npz", **golden)


def write_random_adapter(source, output_directory):
    """Saves a random PEFT adapter for `source`, and returns the PEFT model and LoRA parameters."""
    torch.manual_seed(0)
    adapter_config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["router.weight", "experts.gate_up_proj", "experts.down_proj"],
    )
    model = load_reference_model(source)
    # PEFT would otherwise record the path of the temporary directory.
    model.name_or_path = ""
    model.config.name_or_path = ""
    model = peft.get_peft_model(model, adapter_config)
    lora_params = {key: param for key, param in model.named_parameters() if param.requires_grad}
    for parameter in lora_params.values():
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(output_directory)
    (output_directory / "README.md").unlink()
    return model, lora_params


def write_granite_golden():
    model = load_reference_model(GRANITE_REPOSITORY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE_REPOSITORY)
    cases = {}
    for name, text in TEXT_PROMPTS.items():
        token_ids = tokenizer(text).input_ids
        greedy_tokens = generate_greedy_tokens(model, [token_ids], 40)[0].tolist()
        cases[name] = {"text": text, "ids": token_ids, "greedy": greedy_tokens}
    chat_ids = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    golden = {"prompts": cases, "chat": chat_ids}
    (DATA_DIRECTORY / "granite.json").write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary_directory:
        write_logits_golden(Path(temporary_directory))
        write_granite_golden()
        write_intermediates_golden(Path(temporary_directory))
        with torch.enable_grad():
            write_gradients_golden(Path(temporary_directory))
