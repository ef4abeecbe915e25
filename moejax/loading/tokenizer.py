"""Loads a model's tokenizer, and applies any chat template that its family defines."""

import os

from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.models.config import Config
from moejax.models.registry import get_model_class
from moejax.text.tokenizer import Tokenizer, build_checkpoint_tokenizer, read_tokenizer_files


def read_tokenizer(
    checkpoint: ModelCheckpoint, override: Tokenizer | Source | None = None
) -> Tokenizer:
    """Returns `override`, or else the checkpoint's tokenizer, or else its family's default."""
    config = checkpoint.config
    tokenizer = resolve_tokenizer(override)
    if tokenizer is None:
        tokenizer = build_checkpoint_tokenizer(
            checkpoint.read_tokenizer_files(),
            checkpoint.source,
            get_model_class(config.model_type).text_format,
            config.vocab_size,
        )
    return _apply_family_template(tokenizer, config)


def load_tokenizer(source: Source) -> Tokenizer:
    """Loads a `tokenizer.json`, or the tokenizer of a checkpoint, directory or Hub repository."""
    return read_tokenizer_files(ModelCheckpoint(source).read_standalone_tokenizer_files(), source)


def resolve_tokenizer(
    tokenizer: Tokenizer | Source | None, config: Config | None = None
) -> Tokenizer | None:
    """Loads `tokenizer` if it is a path, and applies the chat template of `config`, if any."""
    if tokenizer is None:
        return None
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    elif not isinstance(tokenizer, Tokenizer):
        raise MoejaxError(f"tokenizer must be a path or a Hub id, not a {type(tokenizer).__name__}")
    return _apply_family_template(tokenizer, config) if config else tokenizer


def _apply_family_template(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    template = config.get_chat_template(tokenizer_has_template=tokenizer.chat_format is not None)
    return tokenizer.with_family_template(template) if template else tokenizer
