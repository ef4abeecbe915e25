"""Behavior that every family shares. Expected values are transformers', preprocessing included."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.cli.main import main
from moejax.loading.abstract import get_quantized_weights
from moejax.utils.pytree import get_param_shapes
from tests.support.family_cases import (
    FAMILIES,
    FAMILIES_DIRECTORY,
    GOLDEN_POSITIONS,
    VARIANTS,
    make_media_inputs,
    make_prompt,
)
from tests.support.family_models import (
    FAMILY_GOLDEN,
    GREEDY_OPTIONS,
    SINGLE_DEVICE_OPTIONS,
    get_golden_greedy_tokens,
    get_golden_prompt,
    load_family_model,
)
from tests.support.generation import make_oracle_proposer
from tests.support.helpers import add_random_lora, assert_trees_equal, mark_sweep_cases

THREE_AXIS_MESH = "data=2,expert=2,tensor=2"
DECODER_PLAN = "decoder=W4/g32 embed=W5/g16/sym"
ENCODER_PLANS = {"image": "vision=W3/g16", "audio": "audio=W6"}
parametrize_families = pytest.mark.parametrize("name", FAMILIES)


def make_mixed_batch(name):
    """Returns the golden prompt and a shorter text-only prompt, and their media arguments."""
    media_inputs = {
        modality: [source, None] for modality, source in make_media_inputs(name).items()
    }
    return [get_golden_prompt(name), make_prompt(seed=1)[:11]], media_inputs


@pytest.mark.parametrize("name", FAMILIES + VARIANTS)
def test_logits_match_transformers(name):
    [logits] = load_family_model(name)([get_golden_prompt(name)], **make_media_inputs(name))
    np.testing.assert_allclose(logits[GOLDEN_POSITIONS], FAMILY_GOLDEN[f"{name}/logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "mesh"),
    mark_sweep_cases(
        itertools.product(FAMILIES, ["data=1", THREE_AXIS_MESH]),
        slow=[
            (name, THREE_AXIS_MESH if name in ("gpt-oss", "inkling") else "data=1")
            for name in FAMILIES
        ],
    ),
)
def test_generation_matches_transformers_alone_batched_shared_and_preempted(
    name, mesh, force_speculation, small_pages
):
    model = moejax.load(FAMILIES_DIRECTORY / name, mesh=mesh, dtype="float32")
    prompt = get_golden_prompt(name)
    media_inputs = make_media_inputs(name)
    expected = get_golden_greedy_tokens(name)
    propose_correct_tokens = make_oracle_proposer(
        [prompt], [moejax.Completion(expected)], error_interval=3
    )
    uses_draft = False

    def propose_tokens(token_ids):
        is_golden = token_ids[: len(prompt)] == prompt
        return propose_correct_tokens(token_ids)[:3] if uses_draft and is_golden else []

    # Each rank's cache holds the golden sequence and three more pages.
    dp_size = model.mesh.shape["data"]
    cache_tokens = dp_size * (len(prompt) + len(expected) + 24)
    engine = moejax.Engine(
        model,
        draft=propose_tokens,
        batch_size=4 * dp_size,
        chunk_size=16,
        cache_tokens=cache_tokens,
    )
    prompts, batch_media_inputs = make_mixed_batch(name)
    first, second = engine.generate(prompts, **batch_media_inputs, **GREEDY_OPTIONS)
    assert first.tokens == expected
    assert second.tokens == model([prompts[1] + second.tokens])[0, 10:-1].argmax(-1).tolist()

    for uses_draft in (False, True):
        engine.clear()
        [alone] = engine.generate([prompt], **media_inputs, **GREEDY_OPTIONS)
        assert alone.tokens == expected
        assert (0 < engine.statistics.accepted < engine.statistics.drafted) == uses_draft
        [continuation] = engine.generate(
            [prompt + expected[:3]], **media_inputs, max_tokens=2, ignore_eos=True
        )
        assert continuation.reused >= len(prompt)
        assert continuation.tokens == expected[3:5]

        # Another call needs most of the pages, so it preempts the samples and evicts their prefix.
        stream = engine.stream([prompt], n=4 * dp_size, **media_inputs, **GREEDY_OPTIONS)
        statistics = engine.statistics
        pieces = list(itertools.islice(stream, 5 * dp_size))
        engine.generate([[5] * len(prompt)], max_tokens=1)
        pieces += stream
        for index in range(4 * dp_size):
            assert [piece.token for piece in pieces if piece.index == index] == expected
        assert statistics.reused >= len(prompt)
        assert statistics.preempted


@parametrize_families
def test_attention_is_sharded_over_expert_and_tensor_axes(name):
    model = moejax.load(FAMILIES_DIRECTORY / name, mesh=THREE_AXIS_MESH, dtype="float32")
    kernel = jax.tree.leaves(model.model.layers[0].self_attn.q_proj.kernel)[0]
    assert kernel.sharding.shard_shape(kernel.shape)[1] * 4 == kernel.shape[1]


@pytest.mark.parametrize("name", [*FAMILIES, "north-nvfp4"])
def test_save_round_trips_weights_and_config(name, tmp_path):
    model = load_family_model(name)
    for format_name in ("tensorstore", "safetensors"):
        moejax.save(model, tmp_path / format_name, format=format_name)
        restored_model = moejax.load(tmp_path / format_name, **SINGLE_DEVICE_OPTIONS)
        assert restored_model.config == model.config
        assert_trees_equal(jax.tree.leaves(restored_model), jax.tree.leaves(model))
    assert type(model.config).from_dict(model.config.to_dict()) == model.config


@pytest.mark.slow
@parametrize_families
def test_quantized_logits_match_dequantized_logits(name, tmp_path):
    media_inputs = make_media_inputs(name)
    plan = " ".join([DECODER_PLAN, *(ENCODER_PLANS[modality] for modality in media_inputs)])
    source_directory = str(FAMILIES_DIRECTORY / name)
    quantized_directory = str(tmp_path / "quantized")
    dequantized_directory = str(tmp_path / "dequantized")
    assert main(["convert", source_directory, quantized_directory, "--quantize", plan]) == 0
    assert main(["convert", quantized_directory, dequantized_directory, "--expand"]) == 0
    quantized_model = moejax.load(quantized_directory, **SINGLE_DEVICE_OPTIONS)
    dequantized_model = moejax.load(dequantized_directory, **SINGLE_DEVICE_OPTIONS)
    assert get_quantized_weights(quantized_model)
    assert not get_quantized_weights(dequantized_model)

    quantized_on_load = moejax.load(source_directory, quantize=plan, **SINGLE_DEVICE_OPTIONS)
    assert_trees_equal(jax.tree.leaves(quantized_on_load), jax.tree.leaves(quantized_model))
    tokens = [get_golden_prompt(name)]
    expected = dequantized_model(tokens, **media_inputs)
    np.testing.assert_allclose(quantized_model(tokens, **media_inputs), expected, atol=1e-4)


@pytest.mark.slow
@parametrize_families
def test_gradients_match_transformers(name):
    tokens = np.array([get_golden_prompt(name)])

    def compute_loss(model):
        logprobs = jax.nn.log_softmax(model(tokens, **make_media_inputs(name))[0, -21:-1])
        return -logprobs[np.arange(20), tokens[0, -20:]].mean()

    gradients = nnx.jit(nnx.grad(compute_loss))(load_family_model(name))
    first_gradient = gradients["model"]["layers"][0]["input_layernorm"]["kernel"][...]
    expected_gradient = FAMILY_GOLDEN[f"{name}/first_norms_gradient"]
    np.testing.assert_allclose(first_gradient, expected_gradient, atol=1e-4)
    global_norm = np.linalg.norm([np.linalg.norm(leaf) for leaf in jax.tree.leaves(gradients)])
    np.testing.assert_allclose(global_norm, FAMILY_GOLDEN[f"{name}/gradients_norm"], rtol=1e-4)


@parametrize_families
def test_save_adapter_round_trips_lora(name, tmp_path):
    source = FAMILIES_DIRECTORY / name
    model = moejax.load(source, **SINGLE_DEVICE_OPTIONS)
    moejax.save_adapter(add_random_lora(model), tmp_path / "lora")
    restored_model = moejax.load(source, adapter=tmp_path / "lora", **SINGLE_DEVICE_OPTIONS)
    assert_trees_equal(jax.tree.leaves(restored_model), jax.tree.leaves(model))


@parametrize_families
def test_tiny_config_builds_model(name):
    config = type(load_family_model(name).config).tiny()
    assert "model/norm/kernel" in get_param_shapes(moejax.random_model(config, mesh="data=1"))
