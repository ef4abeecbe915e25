"""Every implementation of `logit_threshold` keeps the tokens that sorting would keep."""

import functools

import jax
import numpy as np
import pytest

from moejax.ops.logit_threshold import logit_threshold, search_threshold_bits
from moejax.ops.operands import LogitThresholdOperands
from tests.support.kernels import ACCELERATOR_KERNELS, expect_kernels

# temperature, top_k, top_p, min_logit
SETTINGS = [
    *((1, top_k, 1, -np.inf) for top_k in (0, 1, 2, 50, 3000, 5003)),
    *((0.7, 0, top_p, -np.inf) for top_p in (0, 1e-9, 0.3, 0.9, 0.999)),
    (1e-30, 0, 0.5, -np.inf),
    (1e30, 0, 0.5, -np.inf),
    (2, 0, 0.6, 0.1),
    (1, 4000, 1, 0.1),
    (1, 0, 1, 0.1),
]


def make_operands(distribution):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 0.1 if distribution == "flat" else 4, (len(SETTINGS), 5003))
    if distribution == "tied":
        logits = logits.round() + 0.0  # without negative zeros
    if distribution == "masked":
        logits[rng.random(logits.shape) < 0.99] = -np.inf
    temperature, top_k, top_p, min_logits = np.array(SETTINGS, np.float32).T
    return LogitThresholdOperands(
        logits=logits.astype(np.float32),
        min_logits=min_logits,
        temperature=temperature,
        top_k=top_k.astype(np.int32),
        top_p=top_p,
    )


def assert_thresholds_match_sorting(operands, thresholds):
    for logits, threshold, settings in zip(operands.logits, thresholds, SETTINGS, strict=True):
        temperature, top_k, top_p, min_logit = settings
        ordered = -np.sort(-logits[(logits >= min_logit) & np.isfinite(logits)].astype(np.float64))
        masses = np.cumsum(np.exp((ordered - ordered[0]) / temperature))
        indices = [len(ordered) - 1] * 2
        if top_k:
            indices = [min(top_k, len(ordered)) - 1] * 2
        elif top_p < 1:  # float32 sums may move the boundary by this much
            indices = np.searchsorted(masses / masses[-1], [top_p - 2e-6, top_p + 2e-6])
        min_count, max_count = ((ordered >= ordered[index]).sum() for index in indices)
        assert min_count <= ((logits >= threshold) & np.isfinite(logits)).sum() <= max_count, (
            settings
        )


@pytest.mark.parametrize("kernels", ["cpu", "portable", *ACCELERATOR_KERNELS], indirect=True)
@pytest.mark.parametrize("distribution", ["peaked", "flat", "tied", "masked"])
def test_threshold_matches_sorting(kernels, distribution):
    operands = make_operands(distribution)
    with expect_kernels(logit_threshold="cpu_logit_threshold" if kernels == "cpu" else "xla"):
        thresholds = jax.jit(functools.partial(logit_threshold, kernels=kernels))(operands)
    assert_thresholds_match_sorting(operands, np.asarray(thresholds))


def test_xla_fallback_matches_sorting_when_specialized_for_gpu():
    operands = make_operands("peaked")
    thresholds = jax.jit(search_threshold_bits, static_argnums=1)(operands, "gpu")
    assert_thresholds_match_sorting(operands, np.asarray(thresholds))
