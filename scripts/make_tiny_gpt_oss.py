#!/usr/bin/env python3
"""Trains checkpoints/tiny-gpt-oss on the Python documentation in Debian's python3.11-doc.

apt-get install python3.11-doc
scripts/python scripts/make_tiny_gpt_oss.py checkpoints/tiny-gpt-oss
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optax
import tokenizers

import moejax
from moejax.text.harmony.tokens import REQUIRED_SPECIAL_TOKENS
from moejax.utils.pytree import get_variables

VOCAB_SIZE = 2048
LEARNING_RATE = 4e-3
CONFIG_OVERRIDES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 32,
}
# By the last part of a parameter's path. `random_model`'s values are too large to train from.
INITIAL_STDS = {"embedding": 0.1, "kernel": 0.03}
PARAGRAPHS_PER_RECORD = 8

_DEFINITION = re.compile(r"\.\. (?:function|class|method|exception|module):: ([\w.]+)")


def extract_prose(block: str) -> str | None:
    """Returns a paragraph without its markup, or None for code, a table or a heading."""
    text = re.sub(r":[\w:]+:`[~!]?([^`<]*?)\s*(?:<[^`]*>)?`", r"\1", " ".join(block.split()))
    text = re.sub(r"``|\*+", "", text).removesuffix(":")
    is_prose = re.fullmatch(r"[A-Z][^`|>=\\]{40,}[.:]", text) and "---" not in text
    return text.removesuffix(":").removesuffix(".") + "." if is_prose else None


def iter_records(source_directory: Path) -> Iterator[dict[str, Any]]:
    """Yields each page's prose, and a conversation for each name that it defines."""
    for page in sorted(source_directory.rglob("*.rst.txt")):
        paragraphs = []
        definition = None
        for block in re.split(r"\n\s*\n", page.read_text("utf-8")):
            if text := extract_prose(block):
                paragraphs.append(text)
                if definition:
                    question = {"role": "user", "content": f"What is {definition[1]}?"}
                    yield {"messages": [question, {"role": "assistant", "content": text}]}
            definition = _DEFINITION.match(block.strip())
        for start in range(0, len(paragraphs), PARAGRAPHS_PER_RECORD):
            yield {"text": "\n".join(paragraphs[start : start + PARAGRAPHS_PER_RECORD])}


def train_tokenizer(texts: list[str]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=list(REQUIRED_SPECIAL_TOKENS),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def initialize_model(eos_token_id: int) -> moejax.LanguageModel:
    config = moejax.GptOssConfig.tiny(eos_token_id=eos_token_id, **CONFIG_OVERRIDES)
    model = moejax.random_model(config, mesh="data=1")
    for path, variable in get_variables(model).items():
        values = variable[...]
        if path.endswith("norm/kernel"):
            variable[...] = values * 0 + 1
        else:
            std = INITIAL_STDS.get(path.rpartition("/")[2], 0)
            variable[...] = values * (std / values.std())
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination")
    parser.add_argument("--sources", type=Path, default="/usr/share/doc/python3.11/html/_sources")
    parser.add_argument("--steps", type=int, default=2500)
    options = parser.parse_args()
    records = list(iter_records(options.sources))
    if not records:
        parser.error(f"{options.sources} has no documentation: install python3.11-doc")
    documents = [record for record in records if "text" in record]
    # Most of a conversation is the system prompt, which is not in the loss, so half are omitted.
    conversations = [record for record in records if "messages" in record][::2]

    tokenizer = train_tokenizer([document["text"] for document in documents])
    model = initialize_model(tokenizer.get_vocab()["<|return|>"])
    warmup_steps = options.steps // 20
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, warmup_steps, options.steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95, weight_decay=0.1)
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        tokenizer_file = Path(temporary_directory, "tokenizer.json")
        tokenizer.save(str(tokenizer_file), pretty=False)
        losses = moejax.finetune(
            model,
            documents + conversations,
            tokenizer_file,
            optimizer=optimizer,
            steps=options.steps,
            balance=0.02,
        )
        print("held-out loss:", {step: round(loss, 3) for step, loss in losses.held_out.items()})
        moejax.save(model, options.destination, tokenizer=tokenizer_file, overwrite=True)


if __name__ == "__main__":
    main()
