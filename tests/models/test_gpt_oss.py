"""gpt-oss: its parameter tree, corner cases of its MoE layer, and the memory of a compiled step."""

import json
import math
import re

import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.loading.model_checkpoint import read_config
from moejax.utils.memory import count_bytes
from tests.support.cases import TINY_DIRECTORY
from tests.support.generation import build_abstract_step
from tests.support.helpers import ROOT, compile_step, get_float32_weights

FULL_SIZE_DIRECTORY = ROOT / "checkpoints" / "gpt-oss-20b"
TOKENS = np.arange(24).reshape(2, 12)


def make_moe_layer(mesh, **options):
    model = moejax.random_model(moejax.GptOssConfig.tiny(), mesh=mesh, dtype="float32", **options)
    return model.model.layers[0].mlp


def compute_reference_experts(mlp, x, topk_ids, topk_weights):
    """Computes the MoE output in NumPy, one token and expert at a time."""
    weights = get_float32_weights(mlp.experts)

    def apply_projection(name, expert_id, inputs):
        kernel = weights[f"{name}_proj/kernel"][expert_id]
        return inputs @ kernel + weights[f"{name}_proj/bias"][expert_id]

    output = np.zeros_like(x)
    for (token_index, rank), expert_id in np.ndenumerate(topk_ids):
        gate = np.minimum(apply_projection("gate", expert_id, x[token_index]), 7)
        up = np.clip(apply_projection("up", expert_id, x[token_index]), -7, 7)
        activations = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
        expert_output = apply_projection("down", expert_id, activations)
        output[token_index] += topk_weights[token_index, rank] * expert_output
    return output


def test_abstract_20b_matches_published_index():
    index = json.loads((FULL_SIZE_DIRECTORY / "tensorstore_index.json").read_text())
    entries = index["prefixes"]["model"]
    model = moejax.abstract_model(read_config(FULL_SIZE_DIRECTORY))
    actual = {}
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        array = variable.get_value()
        actual["model/" + "/".join(map(str, path))] = (list(array.shape), array.dtype.name)
    assert len(entries) == 459
    assert actual == {entry["path"]: (entry["shape"], entry["dtype"]) for entry in entries}


@pytest.mark.parametrize(
    ("changes", "num_parameters", "quantized_gb"),
    [
        ({}, 20_914_757_184, 13.76),
        ({"num_hidden_layers": 36, "num_local_experts": 128}, 116_829_156_672, 65.25),
    ],
)
def test_abstract_model_has_published_size(changes, num_parameters, quantized_gb):
    config = moejax.GptOssConfig(**changes)
    assert count_bytes(moejax.abstract_model(config)) == 2 * num_parameters
    quantized_model = moejax.abstract_model(config, mesh="data=1", quantize="mxfp4")
    assert round(count_bytes(quantized_model) / 1e9, 2) == quantized_gb


def test_yarn_correction_range_is_not_rounded(transformers_golden):
    rope = read_config(FULL_SIZE_DIRECTORY).rope
    correction_range = rope.yarn.get_correction_range(64, rope.theta)
    assert correction_range == pytest.approx((8.0928, 17.3980), abs=1e-4)
    assert rope.yarn.attention_scaling == pytest.approx(1.346574)
    np.testing.assert_allclose(rope.compute_inv_freq(64), transformers_golden["yarn"], rtol=1e-6)


def test_config_is_equal_for_both_rope_key_formats():
    config = read_config(TINY_DIRECTORY / "tensorstore")
    assert config == read_config(TINY_DIRECTORY / "tensorstore-newest")
    assert config.rope.yarn.factor == 32
    assert [config.get_sliding_window(index) for index in range(4)] == [8, None, 8, None]


@pytest.mark.parametrize("mesh", ["data=1", "expert=2,tensor=4"])
def test_down_bias_is_weighted_and_added_once(mesh):
    mlp = make_moe_layer(mesh)
    mlp.experts.down_proj.kernel[...] *= 0
    x = np.random.default_rng(0).normal(size=(5, 64)).astype("f4")
    topk_ids, topk_weights = map(np.asarray, mlp.route_tokens(x))
    biases = np.asarray(mlp.experts.down_proj.bias[...])[topk_ids]
    expected = (topk_weights[..., None] * biases).sum(1)
    np.testing.assert_allclose(nnx.jit(type(mlp).__call__)(mlp, x), expected, atol=1e-6)


@pytest.mark.parametrize("kernels", ["cpu", "portable"])
def test_moe_drops_no_token_when_all_select_same_experts(kernels):
    mlp = make_moe_layer("expert=2", kernels=kernels)
    mlp.router.bias[...] += np.where(np.arange(8) < 4, 100, 0)
    x = np.random.default_rng(0).normal(size=(600, 64)).astype("f4")
    topk_ids, topk_weights = map(np.asarray, mlp.route_tokens(x))
    assert set(topk_ids.ravel()) == {0, 1, 2, 3}
    expected = compute_reference_experts(mlp, x, topk_ids, topk_weights)
    np.testing.assert_allclose(nnx.jit(type(mlp).__call__)(mlp, x), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "portable"])
@pytest.mark.parametrize("mesh", ["data=1", "tensor=2"])
def test_quantized_model_accepts_sizes_that_are_not_block_multiples(mesh, kernels):
    config = moejax.GptOssConfig.tiny(hidden_size=70, intermediate_size=44, num_hidden_layers=1)
    unquantized_model = moejax.random_model(config, mesh="data=1", dtype="float32")
    quantized_model = moejax.random_model(
        config, mesh=mesh, dtype="float32", quantize="mxfp4", kernels=kernels
    )
    np.testing.assert_allclose(quantized_model(TOKENS), unquantized_model(TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "portable"])
@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_full_size_step_copies_no_expert_stack_or_cache(kernels, quantize):
    config = moejax.GptOssConfig(num_hidden_layers=2)
    model = moejax.abstract_model(config, mesh="data=1", quantize=quantize, kernels=kernels)
    # The keys of the full attention layer are 134 MB, and an expert stack is 531 MB.
    assert compile_step(model, 1).memory_analysis().temp_size_in_bytes < 100e6
    assert compile_step(model, 512).memory_analysis().temp_size_in_bytes < 300e6


@pytest.mark.slow
@pytest.mark.parametrize("query_len", [1, 512])
def test_long_context_grows_only_full_attention_caches(query_len):
    model = moejax.abstract_model(moejax.GptOssConfig(num_hidden_layers=2), mesh="data=1")
    bytes_per_token = 2 * 8 * 64 * 2  # keys and values, heads, head_dim, itemsize
    temp_sizes = []
    for capacity in (1024, 32768):
        step, arguments = build_abstract_step(
            model, batch_size=1, query_len=query_len, num_slots=1, capacity=capacity
        )
        window_bytes, full_bytes = map(count_bytes, arguments[1].layers)
        assert window_bytes <= 3072 * bytes_per_token  # a chunk, and a few cached windows
        assert full_bytes == capacity * bytes_per_token
        temp_sizes.append(step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
    assert temp_sizes[1] < 1.1 * temp_sizes[0]


def test_step_does_not_copy_experts_that_fit_one_panel():
    config = moejax.GptOssConfig.tiny(
        hidden_size=1024, intermediate_size=512, num_local_experts=128
    )
    model = moejax.abstract_model(config, mesh="data=1", kernels="portable")
    assert compile_step(model, 1).memory_analysis().temp_size_in_bytes < 30e6  # a stack is 134 MB


def test_sharded_step_gathers_no_weight():
    config = moejax.GptOssConfig(num_hidden_layers=2)
    model = moejax.abstract_model(config, mesh="expert=4,tensor=4", quantize="mxfp4")
    hlo_text = compile_step(model, 1).as_text()
    collective_shapes = re.findall(r"= \(?\w+\[([\d,]*)\]\S* (?:all-|collective-)", hlo_text)
    sizes = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in collective_shapes]
    assert sizes
    assert max(sizes) <= config.vocab_size
