"""Interprets a checkpoint as a model: its config, its tokenizer and the weight of each parameter.

A stored tensor reaches a parameter in three steps:

1. `reader.weights` groups the codes and scales of each quantized weight.
2. `retained_weights` stacks experts that are stored one by one, and omits what the recipe drops.
3. `param_weights` maps stored names to parameter paths, splitting and transposing as needed.

All of these are lazy: they hold shapes and dtypes, and read values only on request.
"""

import collections
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from moejax.checkpoint.reader import (
    AUXILIARY_FILES,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    CheckpointReader,
)
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.checkpoint.weight_map import WeightMatch, match_weights, stack_experts
from moejax.errors import MoejaxError
from moejax.files.io import check_file_exists, read_bytes, read_json
from moejax.files.paths import Source
from moejax.files.source import get_absolute_name, resolve_source
from moejax.loading.abstract import (
    abstract_model,
    build_unsharded_abstract_model,
    install_quantized_params,
    make_quantized_spec,
)
from moejax.loading.quantize import (
    QuantizationCandidate,
    RecipeSource,
    find_model_candidates,
    find_tensor_candidates,
    resolve_recipe,
    select_rules,
)
from moejax.models import config_conversion
from moejax.models.base import CheckpointMetadata, LanguageModel
from moejax.models.config import Config
from moejax.models.config_validation import parse_eos_token_ids
from moejax.models.registry import MODEL_CLASSES, get_model_class
from moejax.ops.registry import Kernels
from moejax.quant.recipe import Recipe, Rule
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.text.conversion import can_convert_gguf_tokenizer, convert_gguf_tokenizer
from moejax.text.tokenizer import BPE_FILES, TOKENIZER_FILES, TOKENIZER_JSON, add_tokenizer_json
from moejax.utils.indexing import Shape
from moejax.utils.pytree import get_param_shapes, get_variables

ConfigSource = Config | Mapping[str, Any] | Source | None

_EXPERT_BIAS = re.compile(r"model\.layers\.\d+\.mlp\.experts\.\w+\.bias")


class _Projector(NamedTuple):
    """A file beside a GGUF model that contains its vision encoder."""

    reader: CheckpointReader
    vision_config: dict[str, Any]


class ModelCheckpoint:
    """An opened checkpoint, with the config and the quantization recipe that apply to it.

    Open it once and pass it on: each file is read when a member first needs it, and is cached. No
    weight is downloaded from the Hub until `download_weights` is called. The members that concern
    parameters require a supported model family.

    Attributes:
        source: The directory, file, bucket URL or Hub id.
        reader: The stored tensors and small files.
        config_override: Replaces the stored config, unless it is None.
        recipe_source: The `quantize` argument, as the caller passed it.
        recipe: The parsed `recipe_source`.
    """

    def __init__(
        self, source: Source, config: ConfigSource = None, quantize: RecipeSource = None
    ) -> None:
        self.source = source
        self.config_override = config
        self.recipe_source = quantize
        self.recipe = resolve_recipe(quantize)
        self.reader = CheckpointReader(source, headers_only=True)
        self._can_read_values = False

    def download_weights(self) -> None:
        """Makes the weights' values readable. Only a Hub repository needs a download for that.

        Weights that were obtained before this call are valid only for their shapes and dtypes.
        """
        if self._can_read_values:
            return
        self.reader.download_weights()
        if projector := self._get_active_projector():
            projector.reader.download_weights()
        self._can_read_values = True
        self._clear_cached_properties("_all_weights", "retained_weights", "_weight_match")

    def with_recipe(self, quantize: RecipeSource) -> ModelCheckpoint:
        """Returns a copy that has another recipe, and shares the opened files."""
        checkpoint = copy.copy(self)
        checkpoint.recipe_source = quantize
        checkpoint.recipe = resolve_recipe(quantize)
        checkpoint._clear_cached_properties(
            "retained_weights",
            "unsharded_abstract_model",
            "_weight_match",
            "quantization_candidates",
        )
        return checkpoint

    def _clear_cached_properties(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)

    # The config.

    @functools.cached_property
    def hf_config(self) -> dict[str, Any]:
        """The config with transformers' keys and any preprocessing keys, or `{}` if absent."""
        if self.config_override is not None:
            hf_config = read_hf_config(self.config_override)
        elif self.reader.is_self_contained:
            hf_config = config_conversion.convert_gguf_config(*_read_header(self.reader))
            if self._projector:
                hf_config = hf_config | {"vision_config": self._projector.vision_config}
        else:
            hf_config = config_conversion.standardize_hf_config(self.reader.read_json(CONFIG_FILE))
        return config_conversion.add_processor_keys(hf_config, self.reader.read_json)

    @property
    def is_supported(self) -> bool:
        """Whether moejax implements the checkpoint's model family."""
        return str(self.hf_config.get("model_type")) in MODEL_CLASSES

    @functools.cached_property
    def config(self) -> Config:
        """The parsed config, with the stop tokens of the generation config added."""
        if not self.hf_config:
            try:
                check_file_exists(self.reader.directory / CONFIG_FILE)
            except MoejaxError as error:
                raise MoejaxError(f"{error}; pass config= (--config)") from None
        config = parse_config(self.hf_config)
        generation_config = self.reader.read_json(GENERATION_CONFIG_FILE)
        generation_eos_ids = parse_eos_token_ids(generation_config.get("eos_token_id"))
        unique_eos_ids = dict.fromkeys(config.eos_token_id + generation_eos_ids)
        return dataclasses.replace(config, eos_token_id=tuple(unique_eos_ids))

    @functools.cached_property
    def _projector(self) -> _Projector | None:
        """The first vision file beside a GGUF file that is compatible with it."""
        text_config = config_conversion.convert_gguf_config(*_read_header(self.reader))
        model_class = MODEL_CLASSES.get(str(text_config["model_type"]))
        if model_class is None or not model_class.config_class.gguf_projector:
            return None
        last_error = None
        for path in self.reader.list_projector_files():
            try:
                reader = CheckpointReader(str(path), headers_only=True)
                vision_config = config_conversion.convert_gguf_vision_config(
                    text_config, *_read_header(reader)
                )
            except MoejaxError as error:
                # An invalid file matters only if no other file is compatible.
                last_error = error
                continue
            if vision_config:
                return _Projector(reader, vision_config)
        if last_error:
            raise last_error
        return None

    def _get_active_projector(self) -> _Projector | None:
        """Returns the projector, unless a config override has removed the vision encoder."""
        if self.reader.is_self_contained and self.hf_config.get("vision_config"):
            return self._projector
        return None

    # The weights.

    @functools.cached_property
    def _all_weights(self) -> dict[str, Weight]:
        weights = self.reader.weights
        if projector := self._get_active_projector():
            weights = weights | projector.reader.weights
        return stack_experts(weights) if self.is_supported else weights

    @functools.cached_property
    def retained_weights(self) -> dict[str, Weight]:
        """The weights that the recipe does not drop, by stored name."""
        return {
            name: weight
            for name, weight in self._all_weights.items()
            if not (self.recipe and self.recipe.drops_weight(name))
        }

    @property
    def dropped_weights(self) -> dict[str, Weight]:
        """The weights that the recipe drops, by stored name."""
        return {
            name: weight
            for name, weight in self._all_weights.items()
            if name not in self.retained_weights
        }

    @property
    def param_weights(self) -> dict[str, Weight]:
        """The weight of each model parameter, by path, in the parameter's orientation."""
        return self._weight_match.weights

    @property
    def param_paths(self) -> dict[str, list[str]]:
        """The paths of the parameters in each stored weight. A fused weight has several."""
        return self._weight_match.paths

    @functools.cached_property
    def _weight_match(self) -> WeightMatch:
        model = self.unsharded_abstract_model
        expected_shapes = get_param_shapes(model)
        weights = {
            name: weight
            for name, weight in self.retained_weights.items()
            if not self._is_ignored_weight(name, weight, expected_shapes)
        }
        weight_maps = model.weight_maps.values()
        return match_weights(weights, expected_shapes, weight_maps, self.config.head_dim)

    def _is_ignored_weight(self, name: str, weight: Weight, param_paths: Collection[str]) -> bool:
        """Returns whether the stored weight `name` is known to have no effect on the model."""
        # Some quantization tools add all-zero biases to experts that have none.
        is_extra_bias = _EXPERT_BIAS.fullmatch(name) and name.replace(".", "/") not in param_paths
        if is_extra_bias and isinstance(weight, LazyTensor):
            return not self._can_read_values or not weight.read().any()
        return self.config.is_ignored_tensor(name)

    # Quantization.

    @functools.cached_property
    def quantization_candidates(self) -> dict[str, QuantizationCandidate]:
        """The weights that a recipe can quantize, by stored name."""
        if not self.is_supported:
            return find_tensor_candidates(self.retained_weights)
        model = self.unsharded_abstract_model
        return find_model_candidates(model, get_param_shapes(model), self.param_paths)

    def select_rules(self, recipe: Recipe | None) -> dict[str, Rule]:
        """Returns the rule of each weight that `recipe` quantizes, by stored name."""
        return select_rules(recipe, self.quantization_candidates, self.retained_weights)

    def get_schemes(self, recipe: Recipe | None) -> dict[str, Scheme]:
        """Returns the scheme of each parameter that `recipe` quantizes, by path."""
        return {
            path: rule.scheme
            for name, rule in self.select_rules(recipe).items()
            for path in self.param_paths[name]
        }

    @property
    def dequantized_bits(self) -> dict[str, int]:
        """The code width of each parameter that is stored quantized and read as floats, by path."""
        return {
            path: bits
            for name, bits in self.reader.dequantized_bits.items()
            for path in self.param_paths.get(name, ())
        }

    # Abstract models.

    @functools.cached_property
    def unsharded_abstract_model(self) -> LanguageModel:
        """An unquantized model on no device, which gives the parameters' paths and shapes."""
        config = self.config.adapt_config_to_checkpoint(self.retained_weights)
        return build_unsharded_abstract_model(config)

    def build_abstract_model(
        self,
        *,
        dtype: Any,
        quantize: RecipeSource,
        layers: int | None = None,
        mesh: Mesh | AbstractMesh | str | None = None,
        kernels: Kernels = "auto",
    ) -> LanguageModel:
        """Returns the abstract model that holds these weights. The arguments are those of `load`.

        A weight that is stored quantized stays quantized, regardless of the config.
        """
        config = self.unsharded_abstract_model.config.truncate_layers(layers)
        weights = self.param_weights
        model = abstract_model(
            config, mesh=mesh, dtype=dtype or _get_dominant_dtype(weights), kernels=kernels
        )

        specs = {
            path: weight for path, weight in weights.items() if isinstance(weight, QuantizedTensor)
        }
        for path, scheme in self.get_schemes(resolve_recipe(quantize)).items():
            specs[path] = make_quantized_spec(path, weights[path].shape, scheme)
        install_quantized_params(
            model, {path: specs[path] for path in get_variables(model) if path in specs}
        )

        if dtype is None:
            _promote_param_dtypes(model, weights)
        return model

    # Small files.

    def read_tokenizer_files(self, names: Sequence[str] = TOKENIZER_FILES) -> dict[str, bytes]:
        """Returns the files in `names` that exist, by name.

        A tokenizer in a GGUF header, or in `vocab.json` and `merges.txt`, is converted to these.
        """
        header = self.reader.header
        if header and can_convert_gguf_tokenizer(header.metadata):
            return convert_gguf_tokenizer(header.metadata)
        contents = self.reader.read_files(names)
        if TOKENIZER_JSON in contents:
            return contents
        return add_tokenizer_json(contents | self.reader.read_files(BPE_FILES), self.source)

    def read_standalone_tokenizer_files(
        self, names: Sequence[str] = TOKENIZER_FILES
    ) -> dict[str, bytes]:
        """Returns the tokenizer files of a source that was passed as a tokenizer.

        The source must have a `tokenizer.json`, or be such a file under any name.
        """
        contents = self.read_tokenizer_files(names)
        file = self.reader.file
        if file and not file.name.endswith((".gguf", ".safetensors")):
            return contents | {TOKENIZER_JSON: read_bytes(file)}
        if TOKENIZER_JSON not in contents:
            check_file_exists(self.reader.directory / TOKENIZER_JSON)
        return contents

    def read_metadata(self) -> CheckpointMetadata:
        """Returns the config and the auxiliary files that a save carries over."""
        if self.reader.is_self_contained:
            # Other files in its directory may belong to another model.
            auxiliary_files = self.read_tokenizer_files()
        else:
            auxiliary_files = self.reader.read_files(AUXILIARY_FILES)
        return CheckpointMetadata(auxiliary_files, self.hf_config, get_absolute_name(self.source))


def read_config(source: Source, config: ConfigSource = None) -> Config:
    """Returns the config of the checkpoint at `source`, or the override `config`."""
    return ModelCheckpoint(source, config).config


def read_hf_config(config: Config | Mapping[str, Any] | Source) -> dict[str, Any]:
    """Returns transformers' keys for a config object, a dict, a JSON file or a checkpoint."""
    if isinstance(config, Config):
        return config.to_dict()
    if isinstance(config, Mapping):
        return config_conversion.standardize_hf_config(config)
    directory, file = resolve_source(config)
    if file and file.name.endswith(".json"):
        return config_conversion.standardize_hf_config(read_json(file))
    # If the checkpoint has no config, `read_json` raises an error that names the file.
    return ModelCheckpoint(config).hf_config or read_json(directory / CONFIG_FILE)


def parse_config(hf_config: Mapping[str, Any]) -> Config:
    """Returns the config object of the family that `hf_config` names in `model_type`."""
    return get_model_class(hf_config.get("model_type")).config_class.from_dict(hf_config)


def _read_header(reader: CheckpointReader) -> tuple[dict[str, Any], dict[str, Shape]]:
    """Returns the metadata and the tensor shapes of a self-contained file."""
    header = reader.header
    assert header is not None
    return header.metadata, {name: tensor.shape for name, tensor in reader.tensors.items()}


def _get_lossless_dtype(weight: Weight) -> np.dtype:
    """Returns the narrowest compute dtype that represents `weight` exactly: float32 for float16."""
    if isinstance(weight, QuantizedTensor):
        return jnp.dtype(jnp.bfloat16)
    return jnp.promote_types(weight.dtype, jnp.bfloat16)


def _get_dominant_dtype(weights: Mapping[str, Weight]) -> np.dtype:
    """Returns the lossless dtype of the largest number of values in `weights`."""
    value_counts: collections.Counter[np.dtype] = collections.Counter()
    for weight in weights.values():
        value_counts[_get_lossless_dtype(weight)] += math.prod(weight.shape)
    [(dtype, _)] = value_counts.most_common(1)
    return dtype


def _promote_param_dtypes(model: LanguageModel, weights: Mapping[str, Weight]) -> None:
    """Widens each unquantized parameter of the abstract `model` that would round its weight."""
    for path, variable in get_variables(model).items():
        array = variable.get_value()
        if isinstance(array, jax.ShapeDtypeStruct):
            dtype = jnp.promote_types(array.dtype, _get_lossless_dtype(weights[path]))
            variable.set_value(array.update(dtype=dtype))
