"""The model class of each family, by the `model_type` of its config."""

from typing import Any

from moejax.errors import MoejaxError
from moejax.models.base import LanguageModel
from moejax.models.cohere2_moe import Cohere2Moe
from moejax.models.gpt_oss import GptOss
from moejax.models.granite import GraniteMoe
from moejax.models.inkling.model import Inkling
from moejax.models.moondream.model import Phi
from moejax.models.qwen3 import Qwen3, Qwen3Moe
from moejax.models.qwen3_asr.model import Qwen3Asr

MODEL_CLASSES: dict[str, type[LanguageModel]] = {
    model_class.config_class.model_type: model_class
    for model_class in (GptOss, GraniteMoe, Cohere2Moe, Inkling, Phi, Qwen3, Qwen3Moe, Qwen3Asr)
}


def get_model_class(model_type: Any) -> type[LanguageModel]:
    """Returns the model class for `model_type`, or raises `MoejaxError` if there is none."""
    if not isinstance(model_type, str) or model_type not in MODEL_CLASSES:
        raise MoejaxError(
            f"unknown model family: its config has model_type {model_type!r}; "
            f"accepted: {', '.join(MODEL_CLASSES)}"
        )
    return MODEL_CLASSES[model_type]
