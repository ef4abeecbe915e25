"""Masking and forcing experts, steering, and activation patching."""

import jax
import numpy as np
import pytest

import moejax
from moejax.probing.trace import TRACE_POINTS
from tests.support.cases import TINY_DIRECTORY


def test_mask_and_force_experts_change_selection_but_not_original_model(model, tokens, full_trace):
    masked_model = moejax.mask_experts(model, 0, [1, 2])
    patched_model = moejax.force_experts(masked_model, 0, 5, positions=slice(4, 9))
    trace = moejax.trace(patched_model, tokens, TRACE_POINTS)

    router_logits = np.asarray(full_trace.router_logits[0])
    selection_scores = router_logits.copy()
    selection_scores[..., [1, 2]] = -np.inf
    selection_scores[:, 4:9, 5] = np.inf
    expected_ids = np.argsort(-selection_scores)[..., : model.config.num_experts_per_tok]
    np.testing.assert_array_equal(trace.experts[0], expected_ids)
    exponentials = np.exp(np.take_along_axis(router_logits, expected_ids, axis=-1))
    expected_weights = exponentials / exponentials.sum(-1, keepdims=True)
    np.testing.assert_allclose(trace.weights[0], expected_weights, atol=1e-6)

    np.testing.assert_array_equal(model(tokens), full_trace.logits)
    assert patched_model.lm_head.kernel[...] is model.lm_head.kernel[...]


@pytest.mark.slow
def test_steer_adds_vector_at_positions_and_is_differentiable(model, tokens, full_trace):
    vector = np.linspace(-1, 1, 64, dtype=np.float32)
    trace = moejax.trace(moejax.steer(model, 0, vector, positions=[2, 7]), tokens, TRACE_POINTS)
    expected = np.array(full_trace.residual[0])
    expected[:, [2, 7]] += vector
    np.testing.assert_allclose(trace.residual[0], expected, atol=1e-5)

    def sum_logprobs(vector):
        return moejax.token_logprobs(moejax.steer(model, 1, vector), tokens).sum()

    gradient = np.asarray(jax.grad(sum_logprobs)(vector))
    finite_difference = sum_logprobs(vector + 1e-3 * gradient) - sum_logprobs(vector)
    assert finite_difference == pytest.approx(1e-3 * gradient @ gradient, rel=0.05)


def test_patch_with_residual_of_other_prompt_reproduces_its_logits(model, tokens, full_trace):
    patched_model = moejax.patch(model, 0, full_trace.residual[0])
    np.testing.assert_allclose(patched_model(np.zeros_like(tokens)), full_trace.logits, atol=1e-5)
    with pytest.raises(moejax.MoejaxError, match="batch size 2, but the input has batch size 1"):
        patched_model(tokens[:1])
    with pytest.raises(moejax.MoejaxError, match="must have one row"):
        moejax.Engine(patched_model).generate(tokens)


def test_patch_changes_only_selected_point_and_position(model, tokens, full_trace):
    ablated_model = moejax.patch(model, 1, np.zeros(64), point="experts_output", positions=12)
    trace = moejax.trace(ablated_model, tokens, TRACE_POINTS)
    np.testing.assert_allclose(trace.logits[:, :12], full_trace.logits[:, :12], atol=1e-5)
    expected = (full_trace.residual[0] + full_trace.attention_output[1])[:, 12]
    np.testing.assert_allclose(trace.residual[1][:, 12], expected, atol=1e-5)


@pytest.mark.slow
def test_interventions_apply_during_sharded_generation(tokens, full_trace):
    model = moejax.load(TINY_DIRECTORY / "tensorstore", mesh="data=2,expert=2", dtype="float32")
    patched_model = moejax.steer(model, 0, np.linspace(-2, 2, 64), positions=slice(15, None))
    patched_model = moejax.mask_experts(patched_model, None, 3)
    patch_values = full_trace.residual[0][1, 2:4]
    patched_model = moejax.patch(patched_model, 0, patch_values, positions=[9, 14])
    engine = moejax.Engine(patched_model, chunk_size=8)
    completions = engine.generate(tokens, max_tokens=7, ignore_eos=True)
    generated_ids = [completion.tokens for completion in completions]
    sequences = np.hstack([tokens, generated_ids])
    assert patched_model(sequences)[:, 12:-1].argmax(-1).tolist() == generated_ids
    assert model(sequences)[:, 12:-1].argmax(-1).tolist() != generated_ids


@pytest.mark.parametrize(
    ("apply_intervention", "expected_message"),
    [
        (
            lambda model: moejax.mask_experts(model, 4, 0),
            "each of layers must be an integer from -4 to 3, got 4",
        ),
        (
            lambda model: moejax.mask_experts(model, 0, 8),
            "each of experts must be an integer from 0 to 7",
        ),
        (
            lambda model: moejax.mask_experts(
                moejax.mask_experts(model, 0, [0, 1, 2, 3]), 0, [5, 6, 7]
            ),
            "at most",
        ),
        (lambda model: moejax.force_experts(model, 0, range(5)), "at most"),
        (
            lambda model: moejax.force_experts(moejax.mask_experts(model, 0, 1), 0, 1),
            "both masked and forced",
        ),
        (lambda model: moejax.steer(model, 0, np.ones(63)), "point='residual' .* of size 64"),
        (
            lambda model: moejax.steer(model, 0, np.ones(64), positions=-1),
            "each of positions must be",
        ),
        (
            lambda model: moejax.patch(model, 0, np.ones((3, 64)), positions=[1, 2]),
            "3 vectors for 2 positions",
        ),
        (
            lambda model: moejax.patch(model, 0, np.ones(64), point="attention"),
            "cannot modify point='attention'",
        ),
    ],
)
def test_interventions_reject_invalid_arguments(model, apply_intervention, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        apply_intervention(model)


def test_save_rejects_model_with_intervention(model, tmp_path):
    with pytest.raises(moejax.MoejaxError, match="cannot be saved"):
        moejax.save(moejax.mask_experts(model, 0, 1), tmp_path / "output")
