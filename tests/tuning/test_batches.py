"""`Batches`, and the values that a batch accepts in `mask` and `segments`."""

import itertools

import jax
import numpy as np
import optax
import pytest

import moejax
from moejax.tuning.batches import validate_batch

CONFIG = moejax.GptOssConfig.tiny(eos_token_id=7)
TOKENS = np.arange(42).reshape(2, 21) + 5
ONES = np.ones(TOKENS.shape)


def make_array(value):
    array = ONES.astype(np.asarray(value).dtype)
    array[1, 3] = value
    return array


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("mask", value) for value in (-1.0, 0.5, np.nan, 2, -100)),
        *(("segments", value) for value in (0.5, np.nan, 2**32)),
    ],
)
def test_value_that_conversion_would_change_is_rejected(tiny_model, name, value):
    arrays = {"mask": None, "segments": None, name: make_array(value)}
    batch = (TOKENS, arrays["mask"], arrays["segments"])
    trainer = moejax.Trainer(tiny_model, optax.sgd(0.1))
    expected_message = rf"{name}\[1, 3\] is {value}, and {name} must hold"
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.token_logprobs(tiny_model, TOKENS, **arrays)
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        trainer.step(batch)
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        trainer.evaluate([batch])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, jax.numpy.bfloat16])
def test_mask_of_zeros_and_ones_equals_boolean_mask(tiny_model, dtype):
    mask = TOKENS % 3 == 0
    mask[:, 0] = False
    batch = validate_batch((TOKENS, mask.astype(dtype), ONES.astype(dtype)), tiny_model.config)
    np.testing.assert_array_equal(batch.mask, mask)


@pytest.mark.slow
def test_traced_mask_with_weights_gives_nan(tiny_model):
    compute_logprobs = jax.jit(lambda mask: moejax.token_logprobs(tiny_model, TOKENS, mask))
    expected = moejax.token_logprobs(tiny_model, TOKENS, make_array(0.0) == 1)
    np.testing.assert_allclose(compute_logprobs(make_array(0.0)), expected, atol=1e-4)
    assert np.isnan(compute_logprobs(make_array(-1.0))).all()


@pytest.mark.parametrize("pack", [True, False])
def test_epoch_scores_every_token_once_after_its_predecessor(pack):
    boundaries = np.cumsum([0, 2, 70, 16, 17, 3, 9, 9, 5, 31])
    records = [{"tokens": list(range(*bounds))} for bounds in itertools.pairwise(boundaries)]
    examples = moejax.read_examples(records, None, CONFIG)
    batches = moejax.Batches(examples, batch_size=3, length=16, pack=pack)
    second_epoch = [batches.get_batch(len(batches) + index) for index in range(len(batches))]
    for epoch in (batches, second_epoch):
        tokens, mask, segments = (np.vstack(arrays) for arrays in zip(*epoch, strict=True))
        assert sorted(tokens[mask]) == sorted(set(range(boundaries[-1])) - set(boundaries))
        assert (np.roll(tokens, 1)[mask] == tokens[mask] - 1).all()
        assert (np.roll(segments, 1)[mask] == segments[mask]).all()
    assert len(batches.rows) == (11 if pack else 15)
    assert (batches[0].tokens != second_epoch[0].tokens).any()
