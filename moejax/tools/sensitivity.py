"""Measures each weight's sensitivity to quantization, and allocates bits within a budget."""

import contextlib
import dataclasses
import heapq
import re
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array
from tqdm import tqdm

from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.loading.abstract import install_quantized_params, make_quantized_spec
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.restore import restore_param
from moejax.models.base import LanguageModel, is_decoder_param
from moejax.quant.recipe import Recipe, Rule
from moejax.quant.scheme import SUPPORTED_BITS
from moejax.quant.tensor import QuantizedTensor
from moejax.tools.quality import Windows, compare_logits
from moejax.utils.memory import count_bytes
from moejax.utils.pytree import get_variables, replace_variables

_PROBE_BITS = 3  # few enough that the error is much larger than the rounding of activations


def measure_sensitivities(
    model: LanguageModel, checkpoint: ModelCheckpoint, rules: Mapping[str, Rule], windows: Windows
) -> dict[str, float]:
    """Measures the KL divergence from quantizing each weight alone, to 3 bits.

    Each measurement runs the model only from the weight's layer onward.

    Args:
        model: The original model. It is modified during the call, and then restored.
        checkpoint: The checkpoint that `model` was loaded from.
        rules: The rule of each weight, by stored name. Only affine rules in the decoder count.
        windows: The calibration tokens.

    Returns:
        The divergence in nats per token, by stored name.
    """
    layers = model.model.layers
    layer_inputs = [_embed_tokens(model.model, windows)]
    for layer in layers:
        layer_inputs.append(_apply_layer(layer, layer_inputs[-1]))
    reference_logits = [_compute_logits(model, states) for states in layer_inputs[-1]]

    def compute_divergence(path: str) -> float:
        """Runs the part of the model that depends on the parameter at `path`."""
        if match := re.match(r"model/layers/(\d+)/", path):
            first_layer = int(match[1])
            hidden_states = layer_inputs[first_layer]
        elif "embed" in path:
            first_layer = 0
            hidden_states = _embed_tokens(model.model, windows)
        else:
            first_layer = len(layers)
            hidden_states = layer_inputs[-1]
        for layer in layers[first_layer:]:
            hidden_states = _apply_layer(layer, hidden_states)
        divergences = [
            compare_logits(reference, _compute_logits(model, states), window).kl_divergence
            for reference, states, window in zip(
                reference_logits, hidden_states, windows, strict=True
            )
        ]
        return float(np.mean(divergences))

    affine_rules = {
        name: rule
        for name, rule in rules.items()
        if rule.scheme.mode == "affine" and is_decoder_param(checkpoint.param_paths[name][0])
    }
    sensitivities = {}
    for name, rule in tqdm(affine_rules.items(), desc="measuring", unit="tensor", delay=0.5):
        paths = checkpoint.param_paths[name]
        with _apply_temporary_quantization(model, checkpoint, paths, rule):
            sensitivities[name] = compute_divergence(paths[0])
    return sensitivities


def allocate_bits(
    checkpoint: ModelCheckpoint, recipe: Recipe, sensitivities: Mapping[str, float], free_bytes: int
) -> Recipe:
    """Greedily adds one bit at a time to the weight whose divergence falls most per byte.

    Returns:
        `recipe` with a rule in front for each weight that gains bits, which together take at most
        `free_bytes` more.
    """
    rules = checkpoint.select_rules(recipe)
    bits = {name: rules[name].scheme.bits for name in sensitivities}
    candidates: list[tuple[float, str, int]] = []  # a heap of (-gain per byte, name, added bytes)

    def count_weight_bytes(name: str, bit_count: int) -> int:
        scheme = dataclasses.replace(rules[name].scheme, bits=bit_count)
        matrix_shape = checkpoint.quantization_candidates[name].matrix_shape
        return count_bytes(QuantizedTensor.make_abstract_tensor(matrix_shape, scheme))

    def push_bit_candidate(name: str) -> None:
        source = checkpoint.retained_weights[name]
        # A rule with as many bits as a quantized source has would leave that source unchanged.
        max_bits = (
            source.scheme.bits - 1 if isinstance(source, QuantizedTensor) else SUPPORTED_BITS[-1]
        )
        if bits[name] >= max_bits:
            return
        cost_bytes = count_weight_bytes(name, bits[name] + 1) - count_weight_bytes(name, bits[name])
        gain = sensitivities[name] / 4 ** bits[name]  # each bit divides the squared error by 4
        heapq.heappush(candidates, (-gain / max(cost_bytes, 1), name, cost_bytes))

    for name in sensitivities:
        push_bit_candidate(name)
    while candidates:
        _, name, cost_bytes = heapq.heappop(candidates)
        if cost_bytes <= free_bytes:
            free_bytes -= cost_bytes
            bits[name] += 1
            push_bit_candidate(name)

    promotions = [
        {
            "name": f"{rule.name}-promoted-to-{bits[name]}",
            "pattern": f"^{re.escape(name)}$",
            "mode": "affine",
            "bits": bits[name],
            "group_size": rule.scheme.group,
            "symmetric": rule.scheme.symmetric,
        }
        for name, rule in rules.items()
        if bits.get(name, 0) > rule.scheme.bits
    ]
    definition = recipe.definition
    return Recipe.from_dict({**definition, "rules": [*promotions, *definition["rules"]]})


@contextlib.contextmanager
def _apply_temporary_quantization(
    model: LanguageModel, checkpoint: ModelCheckpoint, paths: list[str], rule: Rule
) -> Iterator[None]:
    original_variables = get_variables(model)
    weights = checkpoint.param_weights
    scheme = dataclasses.replace(rule.scheme, bits=_PROBE_BITS)
    specs = {path: make_quantized_spec(path, weights[path].shape, scheme) for path in paths}
    for path, variable in install_quantized_params(model, specs).items():
        restore_param(variable, weights[path])
    yield
    replace_variables(model, {path: original_variables[path] for path in paths})


def _compute_logits(model: LanguageModel, hidden_states: Array) -> Array:
    return _apply_module(model.output_head, _apply_module(model.model.norm, hidden_states))


# These are compiled per module, so that quantizing one weight recompiles only its own module.
_embed_tokens = jax.jit(Decoder.embed_inputs)


@jax.jit
def _apply_module(module: nnx.Module, x: Array) -> Array:
    return module(x)


@jax.jit
def _apply_layer(layer: DecoderLayer, x: Array) -> Array:
    return layer(x)[0]
