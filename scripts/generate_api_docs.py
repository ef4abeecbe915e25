#!/usr/bin/env python3
"""Writes docs/api.md from the signatures and docstrings of moejax's public names."""

import annotationlib
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import moejax

OUTPUT_FILE = Path(__file__).parent.parent / "docs/api.md"
# The public names, by section. A dotted name is a public member of a class or a module.
SECTIONS = {
    "Loading and saving": "load save random_model abstract_model",
    "Models": """
        LanguageModel LanguageModel.__call__ Config Config.tiny Config.from_dict Config.to_dict
        GptOssConfig GraniteMoeConfig Cohere2MoeConfig InklingConfig PhiConfig Qwen3Config
        Qwen3MoeConfig Qwen3AsrConfig
    """,
    "Generation": """
        Engine Engine.load Engine.generate Engine.chat Engine.stream Engine.clear Completion
        Completion.message Piece Logprob ToolCall Statistics PhaseStatistics Tokenizer
        Tokenizer.encode Tokenizer.decode
    """,
    "Fine-tuning": """
        add_lora finetune Losses save_adapter merge_lora token_logprobs read_examples Example
        Batches Batch Trainer Trainer.step Trainer.evaluate
    """,
    "Traces and interventions": """
        trace Trace mask_experts force_experts steer patch plots plots.expert_load
        plots.tokens_by_expert plots.sink_share plots.logit_lens
    """,
    "Errors": "MoejaxError",
}
_INTRODUCTION = """\
# API reference

This page lists all of `moejax`, whose version is `moejax.__version__`. A name that the manual
does not show is internal, and may change in any release. `scripts/generate_api_docs.py` writes this
page from the docstrings.
"""
_SECTION_HEADER = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)
_ENTRY = re.compile(r"([\w*., ]+?): (.*)")
_MAX_SIGNATURE_WIDTH = 96


def list_public_names() -> list[str]:
    return [name for names in SECTIONS.values() for name in names.split()]


def resolve_name(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), moejax)


def get_signature(value: Any) -> inspect.Signature | None:
    """Returns the signature that a user calls, or None for what users only receive or read."""
    is_built_by_users = value in (moejax.Engine, moejax.Trainer, moejax.Batches)
    if not inspect.isroutine(value) and not is_built_by_users:
        return None
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = [item for item in signature.parameters.values() if item.name != "self"]
    if is_built_by_users:
        signature = signature.replace(return_annotation=signature.empty)
    return signature.replace(parameters=parameters)


def format_docstring(docstring: str) -> Iterator[str]:
    """Yields the Markdown blocks of a Google-style docstring."""
    description, *sections = _SECTION_HEADER.split(docstring)
    yield description.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n {4}(?=\S)", body)]
        if title in ("Returns", "Yields"):
            yield f"**{title}:** {' '.join(entries)}"
        else:
            yield f"**{title}:**"
            yield "\n".join(_ENTRY.sub(r"- `\1`: \2", entry, count=1) for entry in entries)


def render_page() -> str:
    blocks = [_INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            value = resolve_name(name)
            blocks.append(f"### `{name}`")
            if signature := get_signature(value):
                width = _MAX_SIGNATURE_WIDTH - len(name)
                parameters = signature.format(max_width=width, quote_annotation_strings=False)
                blocks.append(f"```text\n{name}{parameters}\n```")
            blocks += format_docstring(inspect.getdoc(value) or "")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_FILE.write_text(render_page(), encoding="utf-8")
