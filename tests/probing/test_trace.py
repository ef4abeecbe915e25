"""Recording the intermediate activations of a forward pass."""

import jax
import numpy as np
import pytest

import moejax
from moejax.probing.trace import TRACE_POINTS, compute_logit_lens
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY
from tests.support.helpers import assert_trees_equal, get_float32_weights


@pytest.mark.parametrize("mesh", ["data=1", "data=2,expert=2,tensor=2"])
def test_trace_matches_transformers(make_checkpoint, tokens, mesh):
    expected = np.load(DATA_DIRECTORY / "intermediates.npz")
    model = moejax.load(make_checkpoint("odd"), mesh=mesh, dtype="float32")
    trace = moejax.trace(model, tokens, TRACE_POINTS)
    np.testing.assert_array_equal(trace.logits, model(tokens))
    for point, expected_arrays in expected.items():
        arrays = list(getattr(trace, point).values())
        np.testing.assert_allclose(arrays, expected_arrays, atol=1e-4, err_msg=point)
    np.testing.assert_allclose(
        list(trace.sink_share.values()), 1 - expected["attention"].sum(-1), atol=1e-5
    )


@pytest.mark.slow
def test_trace_preserves_bfloat16_logits_and_records_only_requested_points(tokens):
    model = moejax.load(TINY_DIRECTORY / "tensorstore", mesh="data=1")
    np.testing.assert_array_equal(moejax.trace(model, tokens, TRACE_POINTS).logits, model(tokens))
    trace = moejax.trace(model, tokens, "weights", layers=-1)
    assert list(trace.weights) == [3]
    assert not trace.residual
    assert jax.device_get(trace).weights[-1].shape == (2, 13, model.config.num_experts_per_tok)
    with pytest.raises(moejax.MoejaxError, match="has no residual: add 'residual' to keep"):
        trace.residual[1]


def test_sink_share_is_zero_without_sinks(tokens):
    model = moejax.random_model(moejax.GraniteMoeConfig.tiny(num_hidden_layers=1), mesh="data=1")
    assert_trees_equal(moejax.trace(model, tokens).sink_share[0], np.zeros((2, 8, 13)))


def test_logit_lens_of_last_layer_matches_logits(model, full_trace):
    predicted_ids, _ = compute_logit_lens(model, full_trace.residual[3])
    np.testing.assert_array_equal(predicted_ids, full_trace.logits.argmax(-1))


def test_trace_rejects_unknown_point(model, tokens):
    with pytest.raises(moejax.MoejaxError, match="cannot keep 'router'"):
        moejax.trace(model, tokens, "router")


def test_trace_rejects_attention_that_exceeds_memory(model):
    with pytest.raises(moejax.MoejaxError, match="pass fewer layers"):
        moejax.trace(model, np.zeros((8, 100_000), int), "attention")


def test_load_first_layers_does_not_read_later_layers(checkpoint_directory, tokens):
    all_weights = get_float32_weights(moejax.load(checkpoint_directory))
    for chunk_path in checkpoint_directory.glob("model/model/layers/1/**/0*"):
        chunk_path.unlink()
    quantized_model = moejax.load(checkpoint_directory, layers=1, quantize="attention=W8")
    assert quantized_model.config.num_hidden_layers == 1
    assert quantized_model(tokens).shape == (2, 13, 512)
    expected = {
        path: array
        for path, array in all_weights.items()
        if "layers/0" in path or "layers" not in path
    }
    truncated_model = moejax.load(checkpoint_directory, layers=np.int64(1))
    assert_trees_equal(get_float32_weights(truncated_model), expected)
    with pytest.raises(moejax.MoejaxError, match="layers must be an integer from 1 to 4, got 5"):
        moejax.load(checkpoint_directory, layers=5)
