"""Helpers that the tests of several packages use."""

import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx
from safetensors.numpy import load_file, save_file

import moejax
from moejax.lora.inject import get_lora_params, list_lora_targets
from moejax.ops.testing import compute_relative_error
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.pytree import get_variables
lazy from tests.support.generation import build_abstract_step

ROOT = Path(__file__).parents[2]
HARMONY_TOKENS = [
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|constrain|>"),
]

_NEEDS_GPU_INTERPRETER = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="its interpreter takes no operand from registers"
)
INTERPRETED_KERNELS = [
    pytest.param("gpu-interpreted", marks=[_NEEDS_GPU_INTERPRETER, pytest.mark.slow]),
    pytest.param("tpu-interpreted", marks=pytest.mark.slow),
]


def list_meshes(*device_counts):
    """Returns every mesh that has one of `device_counts` devices."""
    shapes = itertools.product((1, 2, 4, 8, 16), repeat=3)
    return [
        "data={},expert={},tensor={}".format(*shape)
        for shape in shapes
        if math.prod(shape) in device_counts
    ]


def mark_sweep_cases(cases, *, quick=(), slow=()):
    """Returns `cases` as test parameters. Those that are neither quick nor slow are exhaustive."""
    cases = list(cases)
    assert {*quick, *slow} <= set(cases)
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(*case, marks=marks.get(case, pytest.mark.exhaustive)) for case in cases]


def get_float32_weights(model):
    """Returns each parameter by its path, as an unquantized float32 array."""
    dequantize = jax.jit(QuantizedTensor.dequantize)
    weights = {}
    for path, variable in get_variables(model).items():
        weight = jax.device_get(variable.get_value())
        if isinstance(weight, QuantizedTensor):
            weight = dequantize(weight)
        weights[path] = np.asarray(weight, np.float32)
    return weights


def add_random_lora(model, targets=None):
    """Adds nonzero factors to `targets`, by default to every projection of `model`."""
    targets = targets or {target.name for target in list_lora_targets(model)}
    moejax.add_lora(model, targets, rank=3, alpha=5)
    for seed, factor in enumerate(get_lora_params(model).values()):
        values = np.random.RandomState(seed).normal(0, 0.1, factor.shape).astype("f4")
        factor.set_value(jax.device_put(values, factor[...].sharding))
    return model


def compute_gradients(function, model, variable_type=nnx.Param):
    """Returns `function(model)`, and a copy of `model` whose weights are their gradients."""
    value_and_grad = nnx.value_and_grad(function, argnums=nnx.DiffState(0, variable_type))
    value, gradients = nnx.jit(value_and_grad)(model)
    gradient_model = jax.tree.map(lambda array: array, model)
    nnx.update(gradient_model, gradients)
    return value, gradient_model


def assert_weights_close(actual, expected, tolerance):
    """Compares each array, with a `tolerance` that is relative to its largest expected value."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert compute_relative_error(actual[name], array) <= tolerance, name


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def compile_step(model, query_len):
    step, arguments = build_abstract_step(
        model, batch_size=1, query_len=query_len, num_slots=4, capacity=32768
    )
    return step.lower(*arguments).compile()


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def edit_safetensors(directory, edit):
    tensors = load_file(directory / "model.safetensors")
    edit(tensors)
    save_file(tensors, directory / "model.safetensors")


def write_byte_tokenizer(directory, special_tokens=HARMONY_TOKENS, **tokenizer_config):
    """Writes a token for each byte, so that most characters are split, then `special_tokens`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


def run_python(*arguments, **variables):
    """Runs Python successfully in a new process. A variable that is None is unset."""
    environment = {
        name: str(value) for name, value in (os.environ | variables).items() if value is not None
    }
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def record_compilations():
    """Yields a list that gets the details of each compilation in the block."""
    compilations = []

    def record_event(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield compilations
    jax.monitoring.unregister_event_duration_listener(record_event)
