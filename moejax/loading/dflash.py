"""Loads a DFlash draft model onto the mesh of its target model."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import numpy as np

from moejax.checkpoint.reader import CONFIG_FILE, CheckpointReader
from moejax.checkpoint.tensor import LazyTensor
from moejax.checkpoint.weight_map import WeightMap, match_weights
from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.loading import restore
from moejax.models.base import LanguageModel
from moejax.models.config import Config
from moejax.models.dflash import DFlash, DFlashConfig
from moejax.parallel.distributed import propagate_errors
from moejax.parallel.sharding import resolve_mesh_layout
from moejax.utils.memory import check_free_memory, get_required_bytes
from moejax.utils.pytree import get_param_shapes, get_variables

WEIGHT_MAP = WeightMap()
# These map between a reduced draft vocabulary and the target's.
VOCABULARY_TABLES = ("d2t", "t2d")
# Some checkpoints contain the target's norm and LM head, which only training uses.
_TARGET_TENSOR_PREFIX = "verifier_"


def load_draft_model(source: Source, target: LanguageModel) -> DFlash:
    """Loads the draft model at `source`. Every process of the target's mesh calls this."""
    with propagate_errors(target.mesh):
        checkpoint = CheckpointReader(source)
        config = read_draft_config(checkpoint, target.config)
        draft_model = build_abstract_draft_model(config, target, checkpoint.tensors)
        check_free_memory("the draft", get_required_bytes(draft_model), target.mesh)
        _restore_weights(draft_model, checkpoint.tensors, config)
        if draft_model.d2t is not None:
            _restore_vocabulary_tables(draft_model, checkpoint.tensors, config)
    return draft_model


def read_draft_config(checkpoint: CheckpointReader, target_config: Config) -> DFlashConfig:
    """Returns the config of a draft model, or raises `MoejaxError` if it is for another target."""
    try:
        config = DFlashConfig.from_dict(checkpoint.read_json(CONFIG_FILE))
    except MoejaxError as error:
        raise MoejaxError(f"the draft {checkpoint.source}: {error}") from error
    prefix = f"{checkpoint.source} is another model's draft"
    for name in ("vocab_size", "hidden_size"):
        actual = getattr(config, name)
        expected = getattr(target_config, name)
        if actual != expected:
            raise MoejaxError(f"{prefix}: its {name} is {actual}, and the model's is {expected}")
    num_layers = target_config.num_hidden_layers
    if max(config.target_layer_ids) > num_layers:
        raise MoejaxError(f"{prefix}: it reads past the model's {num_layers} layers")
    return config


def build_abstract_draft_model(
    config: DFlashConfig, target: LanguageModel, tensor_names: Collection[str]
) -> DFlash:
    """Returns the abstract draft model for a checkpoint that contains `tensor_names`."""
    mesh_layout = resolve_mesh_layout(target.mesh, target.config.axis_sizes | config.axis_sizes)
    has_reduced_vocabulary = config.draft_vocab_size != config.vocab_size
    return DFlash(
        config,
        dataclasses.replace(target.context, mesh_layout=mesh_layout),
        has_embedding="embed_tokens.weight" in tensor_names,
        has_lm_head="lm_head.weight" in tensor_names or has_reduced_vocabulary,
    )


def _restore_weights(
    draft_model: DFlash, tensors: Mapping[str, LazyTensor], config: DFlashConfig
) -> None:
    skipped_prefixes = (_TARGET_TENSOR_PREFIX, *VOCABULARY_TABLES)
    weights = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(skipped_prefixes)
    }
    expected_shapes = {
        path: shape
        for path, shape in get_param_shapes(draft_model).items()
        if path not in VOCABULARY_TABLES
    }
    match = match_weights(weights, expected_shapes, [WEIGHT_MAP], config.head_dim)
    variables = get_variables(draft_model)
    for path, weight in match.weights.items():
        restore.restore_param(variables[path], weight)


def _restore_vocabulary_tables(
    draft_model: DFlash, tensors: Mapping[str, LazyTensor], config: DFlashConfig
) -> None:
    variables = get_variables(draft_model)
    for name, table in _read_vocabulary_tables(tensors, config).items():
        spec = variables[name].get_value()
        array = jax.make_array_from_callback(spec.shape, spec.sharding, table.__getitem__)
        variables[name].set_value(array)


def _read_vocabulary_tables(
    tensors: Mapping[str, LazyTensor], config: DFlashConfig
) -> dict[str, np.ndarray]:
    """Returns `d2t`, each draft token's offset to its target id, and `t2d`, a mask of those ids."""
    for name in VOCABULARY_TABLES:
        if name not in tensors:
            raise MoejaxError(f"the draft has a reduced vocabulary, and no {name}")
    offsets = tensors["d2t"].read()
    mask = tensors["t2d"].read()
    is_consistent = (
        offsets.shape == (config.draft_vocab_size,)
        and mask.shape == (config.vocab_size,)
        and set((offsets + np.arange(len(offsets))).tolist()) == set(np.flatnonzero(mask))
    )
    if not is_consistent:
        raise MoejaxError("the draft's d2t and t2d do not describe one reduced vocabulary")
    return {"d2t": offsets.astype(np.int32), "t2d": mask.astype(bool)}
