"""Converts the byte-level BPE tokenizers of GGUF files and of Qwen to a `tokenizer.json`."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from moejax.errors import MoejaxError
from moejax.files.io import decode_json, decode_text
from moejax.files.paths import Source
from moejax.text.tokenizer_config import TokenizerConfig

VOCAB_JSON = "vocab.json"
MERGES_TXT = "merges.txt"

_UPPERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWERCASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_O200K_PATTERN = (
    rf"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+{_CONTRACTION}?"
    rf"|{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"
)
_QWEN2_PATTERN = (
    rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
)


class _PreTokenizer(NamedTuple):
    """The way in which text is split into words before merges are applied."""

    pattern: str | None
    use_gpt2_pattern: bool  # whether GPT-2's pattern splits the result again


# The keys are the values of GGUF's `tokenizer.ggml.pre`.
_PRE_TOKENIZERS = {
    "gpt-4o": _PreTokenizer(_O200K_PATTERN, use_gpt2_pattern=False),
    "qwen2": _PreTokenizer(_QWEN2_PATTERN, use_gpt2_pattern=False),
    "refact": _PreTokenizer(r"\p{N}", use_gpt2_pattern=True),
    "starcoder": _PreTokenizer(r"\p{N}", use_gpt2_pattern=True),
    "gpt-2": _PreTokenizer(None, use_gpt2_pattern=True),
    "phi-2": _PreTokenizer(None, use_gpt2_pattern=True),
}
_DEFAULT_PRE_TOKENIZERS = {"phi2": "phi-2"}  # by architecture, for files that predate that key

_CONTROL_TOKEN_TYPE = 3
_USER_DEFINED_TOKEN_TYPE = 4
_TEMPLATE_KEY = "tokenizer.chat_template"
_TOKEN_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "pad_token": "padding_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # GGUF's spelling
}


def can_convert_gguf_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Returns whether a GGUF file has a byte-level BPE tokenizer with a known pre-tokenizer."""
    is_byte_level = metadata.get("tokenizer.ggml.model") == "gpt2"
    return is_byte_level and _get_pre_tokenizer_name(metadata) in _PRE_TOKENIZERS


def convert_gguf_tokenizer(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns `tokenizer.json` and `tokenizer_config.json` for a GGUF file's `metadata`."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        tokens = fields["tokens"]
        special_tokens_map = {
            name: tokens[fields[key]] for name, key in _TOKEN_ID_KEYS.items() if key in fields
        }
        added_tokens = [
            (token, token_type == _CONTROL_TOKEN_TYPE)
            for token, token_type in zip(tokens, fields.get("token_type", ()), strict=False)
            if token_type in (_CONTROL_TOKEN_TYPE, _USER_DEFINED_TOKEN_TYPE)
        ]
        token_ids = {token: token_id for token_id, token in enumerate(tokens)}
        tokenizer = _build_bpe_tokenizer(
            token_ids, fields.get("merges", ()), added_tokens, _get_pre_tokenizer_name(metadata)
        )
        _add_boundary_tokens(
            tokenizer,
            special_tokens_map["bos_token"] if fields.get("add_bos_token") else None,
            special_tokens_map["eos_token"] if fields.get("add_eos_token") else None,
        )
    except Exception as error:  # the library raises no narrower type
        raise MoejaxError(f"the GGUF file's tokenizer is invalid: {error!r}") from error
    tokenizer_config = special_tokens_map | {
        "chat_template": _get_chat_templates(metadata),
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2).encode(),
    }


def convert_qwen_tokenizer(
    files: Mapping[str, bytes], config: TokenizerConfig, source: Source
) -> bytes:
    """Returns the `tokenizer.json` for the `vocab.json` and `merges.txt` in `files`."""
    try:
        token_ids = decode_json(files[VOCAB_JSON], f"{VOCAB_JSON} of {source}")
        added_tokens = config.added_tokens
        token_ids |= {token.content: token_id for token_id, token in added_tokens.items()}
        lines = decode_text(files[MERGES_TXT], f"{MERGES_TXT} of {source}").splitlines()
        merges = (line for line in lines if line and not line.startswith("#version"))
        special_flags = [(token.content, token.special) for token in added_tokens.values()]
        tokenizer = _build_bpe_tokenizer(token_ids, merges, special_flags, "qwen2")
        # transformers applies these two settings only where there is no tokenizer.json.
        fields = config.fields
        _add_boundary_tokens(
            tokenizer,
            config.special_tokens_map.get("bos_token") if fields.get("add_bos_token") else None,
            config.special_tokens_map.get("eos_token") if fields.get("add_eos_token") else None,
        )
    except Exception as error:  # the library raises no narrower type
        raise MoejaxError(f"the tokenizer of {source} is invalid: {error!r}") from error
    return tokenizer.to_str().encode()


def _get_pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    default = _DEFAULT_PRE_TOKENIZERS.get(str(metadata.get("general.architecture")))
    name = str(metadata.get("tokenizer.ggml.pre", default))
    # llama.cpp's converter mislabels Granite 3.1, which does not split digits from their spaces.
    model_name = f"{metadata.get('general.name')} {metadata.get('general.basename')}"
    is_granite_3_1 = re.search(r"granite[ _-]3\.1\b", model_name, re.IGNORECASE)
    return "gpt-2" if name == "refact" and is_granite_3_1 else name


def _get_chat_templates(metadata: Mapping[str, Any]) -> str | list[dict[str, str]] | None:
    """Returns the only template, or a list of named ones, as `tokenizer_config.json` has them."""
    default = metadata.get(_TEMPLATE_KEY)
    templates = {
        key.removeprefix(f"{_TEMPLATE_KEY}."): template
        for key, template in metadata.items()
        if key.startswith(f"{_TEMPLATE_KEY}.")
    }
    if not templates:
        return default
    if default is not None:
        templates["default"] = default
    return [{"name": name, "template": template} for name, template in templates.items()]


def _build_bpe_tokenizer(
    token_ids: Mapping[str, int],
    merges: Iterable[str],
    added_tokens: Iterable[tuple[str, bool]],
    pre_tokenizer_name: str,
) -> tokenizers.Tokenizer:
    """Builds a byte-level BPE tokenizer.

    Args:
        token_ids: The id of each token.
        merges: The merge rules, each two tokens separated by a space.
        added_tokens: The tokens that are never split, each with whether it is a special token.
        pre_tokenizer_name: A key of `_PRE_TOKENIZERS`.
    """
    pattern, use_gpt2_pattern = _PRE_TOKENIZERS[pre_tokenizer_name]
    merge_pairs: list[tuple] = [tuple(merge.split(" ")) for merge in merges]
    ignore_merges = pre_tokenizer_name == "gpt-4o"
    model = tokenizers.models.BPE(dict(token_ids), merge_pairs, ignore_merges=ignore_merges)
    tokenizer = tokenizers.Tokenizer(model)
    if pre_tokenizer_name == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_gpt2_pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(text, special=is_special, normalized=False)
            for text, is_special in added_tokens
        ]
    )
    return tokenizer


def _add_boundary_tokens(
    tokenizer: tokenizers.Tokenizer, bos_token: str | None, eos_token: str | None
) -> None:
    """Makes `tokenizer` put `bos_token` before a text and `eos_token` after it, unless None."""
    tokens = {"bos": bos_token, "eos": eos_token}
    special_tokens = [
        {"id": role, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
        for role, token in tokens.items()
        if token is not None
    ]
    if special_tokens:
        pieces = [piece for piece in ("bos", "$A", "eos") if tokens.get(piece, piece) is not None]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=pieces, special_tokens=special_tokens
        )
