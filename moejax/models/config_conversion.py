"""Converts configs from other formats to transformers' keys, using each family's `Config`."""

from collections.abc import Callable, Mapping
from typing import Any

from moejax.files.io import drop_nulls
from moejax.models import gguf_config
from moejax.models.config_validation import validate_section
from moejax.models.registry import MODEL_CLASSES
from moejax.utils.indexing import Shape


def standardize_hf_config(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the contents of a `config.json` with the keys that transformers reads.

    A config with no `model_type` is tried as each publisher's own format.
    """
    if "model_type" not in hf_config:
        for model_class in MODEL_CLASSES.values():
            config_class = model_class.config_class
            if translated_config := config_class.convert_publisher_config(hf_config):
                return config_class.standardize_keys(translated_config)
    model_type = str(hf_config.get("model_type"))
    if model_type in MODEL_CLASSES:
        return MODEL_CLASSES[model_type].config_class.standardize_keys(hf_config)
    return dict(hf_config)


def add_processor_keys(
    hf_config: dict[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Returns `hf_config` with the checkpoint's image and audio preprocessing keys.

    Args:
        hf_config: The contents of `config.json`.
        read_json: Returns the contents of one of the checkpoint's files, or `{}` if it is absent.
    """
    model_class = MODEL_CLASSES.get(str(hf_config.get("model_type")))
    if not model_class or not model_class.config_class.has_processor:
        return hf_config
    # transformers 5 has a section for each modality, which takes precedence over the older file.
    processor_config = read_json("processor_config.json")
    processor_keys = read_json("preprocessor_config.json") | processor_config
    for name in ("image_processor", "feature_extractor", "audio_processor"):
        processor_keys |= validate_section(name, drop_nulls(processor_config).get(name, {}))
    return model_class.config_class.apply_processor_keys(hf_config, processor_keys)


def convert_gguf_config(metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Returns a GGUF file's config, or only its `model_type` if the architecture is unknown."""
    architecture = metadata.get("general.architecture")
    for model_class in MODEL_CLASSES.values():
        if architecture and model_class.config_class.gguf_architecture == architecture:
            return gguf_config.read_model_config(model_class.config_class, metadata, shapes)
    return {"model_type": architecture}


def convert_gguf_vision_config(
    text_config: Mapping[str, Any], metadata: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, Any] | None:
    """Returns a GGUF projector file's `vision_config`, or None if it is for another text model."""
    projector_type = MODEL_CLASSES[text_config["model_type"]].config_class.gguf_projector
    if metadata.get("clip.projector_type") != projector_type or "v.class_embd" in shapes:
        return None
    if shapes.get("mm.2.bias") != (text_config.get("hidden_size"),):
        return None
    return gguf_config.read_vision_config(metadata, shapes)
