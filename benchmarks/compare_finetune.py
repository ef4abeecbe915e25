"""Trains one LoRA with moejax and with transformers and PEFT, on the same batches.

python -m benchmarks.compare_finetune SOURCE [--data orders|text] [--targets attention]

`orders` is a small task: turn a sentence into a line of a format that no model knows. `text`
fills every row with Python's language reference, all of it in the loss.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import optax
lazy import peft
lazy import torch
lazy import transformers

import moejax
from benchmarks.processes import run_in_subprocess
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer

RANK = 8
LEARNING_RATE = 1e-3
HELD_OUT_COUNT = 32
QUANTITIES = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLORS = ["red", "green", "blue", "black", "white", "yellow"]
PRODUCTS = ["lamps", "chairs", "kettles", "carpets", "clocks", "mirrors", "tables", "baskets"]
CITIES = ["Lyon", "Osaka", "Lima", "Cairo", "Perth", "Oslo", "Quito", "Delhi"]


def make_order_records() -> list[dict[str, Any]]:
    records = []
    for quantity, color, product, city in itertools.product(QUANTITIES, COLORS, PRODUCTS, CITIES):
        request = f"Please send {quantity} {color} {product} to {city}."
        reply = f"{city} | {product}/{color} | x{QUANTITIES.index(quantity) + 2}"
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        records.append({"messages": messages})
    return random.Random(0).sample(records, len(records))


def time_steps(run_step: Callable[[moejax.Batch], float], batches: list[moejax.Batch]) -> str:
    """Summarizes the losses, and the median speed without the first step, which compiles."""
    losses = []
    speeds = []
    for batch in batches:
        start_time = time.perf_counter()
        losses.append(run_step(batch))
        speeds.append((batch.segments > 0).sum() / (time.perf_counter() - start_time))
    first_losses = " ".join(f"{loss:.3f}" for loss in losses[:4])
    return f"{statistics.median(speeds[1:]):.0f} tokens/s; the first losses: {first_losses}"


def train_with_moejax(options: argparse.Namespace, batches: list[moejax.Batch]) -> str:
    engine = moejax.Engine.load(options.source, progress=False)
    moejax.add_lora(engine.model, options.targets, rank=RANK)
    trainer = moejax.Trainer(engine.model, optax.adamw(LEARNING_RATE, weight_decay=0))
    if options.data == "text":
        return time_steps(trainer.step, batches)
    records = make_order_records()[:HELD_OUT_COUNT]
    examples = moejax.read_examples(records, engine.tokenizer, engine.model.config)

    def evaluate_held_out() -> str:
        completions = engine.generate([record["messages"][:1] for record in records], max_tokens=20)
        correct_count = sum(
            completion.text == record["messages"][1]["content"]
            for completion, record in zip(completions, records, strict=True)
        )
        loss = trainer.evaluate(moejax.Batches(examples))
        return f"loss {loss:.3f}, {correct_count} of {HELD_OUT_COUNT} correct"

    initial_quality = evaluate_held_out()
    summary = time_steps(trainer.step, batches)
    return f"{summary}; held out: {initial_quality}, then {evaluate_held_out()}"


def train_with_peft(
    options: argparse.Namespace, batches: list[moejax.Batch], experts_implementation: str
) -> str:
    base_model = transformers.AutoModelForCausalLM.from_pretrained(
        options.source, dtype=torch.bfloat16, experts_implementation=experts_implementation
    )
    expert_parameters = ["experts.gate_up_proj", "experts.down_proj"]
    lora_config = peft.LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=expert_parameters if "experts" in options.targets else None,
    )
    model = peft.get_peft_model(base_model, lora_config).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)

    def run_step(batch: moejax.Batch) -> float:
        tokens = torch.tensor(batch.tokens).long()
        labels = torch.where(torch.tensor(batch.mask), tokens, -100)
        loss = model(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return time_steps(run_step, batches)


def make_batches(options: argparse.Namespace) -> list[moejax.Batch]:
    checkpoint = ModelCheckpoint(options.source)
    is_text = options.data == "text"
    text_records = [{"text": "".join(topics.values())}]
    records = text_records if is_text else make_order_records()[HELD_OUT_COUNT:]
    examples = moejax.read_examples(records, read_tokenizer(checkpoint), checkpoint.config)
    length = 512 if is_text else max(len(example.tokens) for example in examples)
    batches = moejax.Batches(examples, batch_size=2 if is_text else 8, length=length, pack=False)
    return batches[: options.steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--data", choices=["orders", "text"], default="orders")
    parser.add_argument(
        "--targets", choices=["attention,experts", "attention"], default="attention,experts"
    )
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--peer-steps", type=int, default=4, help="steps of PEFT (default 4)")
    options = parser.parse_args()

    batches = make_batches(options)
    print(f"batches of {list(batches[0].tokens.shape)}")
    print(f"moejax: {run_in_subprocess(train_with_moejax, options, batches)}", flush=True)
    for implementation in ("grouped_mm", "eager"):
        peft_batches = batches[: options.peer_steps]
        summary = run_in_subprocess(train_with_peft, options, peft_batches, implementation)
        print(f"PEFT, {implementation}: {summary}", flush=True)


if __name__ == "__main__":
    main()
