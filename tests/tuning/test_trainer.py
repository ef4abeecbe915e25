"""`Trainer`: the updates that a step makes, its memory, and its errors."""

import signal

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moejax
from moejax.utils.memory import count_bytes, count_device_bytes
from tests.support.helpers import (
    add_random_lora,
    assert_trees_equal,
    assert_weights_close,
    compute_gradients,
    get_float32_weights,
)

CONFIG = moejax.GptOssConfig.tiny(num_hidden_layers=1)
TOKENS = np.random.RandomState(0).randint(512, size=(4, 16))
MASK = np.arange(16) < [[16], [5], [9], [2]]


def build_model(mesh="data=1", dtype="float32", **options):
    return moejax.random_model(CONFIG, mesh=mesh, dtype=dtype, **options)


def compute_updates(model, initial_weights):
    """Returns the change of each weight that differs from `initial_weights`."""
    return {
        path: weight - initial_weights[path]
        for path, weight in get_float32_weights(model).items()
        if (weight != initial_weights[path]).any()
    }


def set_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr("moejax.tuning.trainer.get_min_free_bytes", lambda devices: free_bytes)


@pytest.fixture(scope="module")
def reference_step():
    """The loss and the updates of one step of gradient descent on an adapter, at a rate of 1."""
    loss, gradient_model = compute_gradients(
        lambda model: -moejax.token_logprobs(model, TOKENS, MASK).sum() / (MASK.sum() - 4),
        add_random_lora(build_model()),
        nnx.LoRAParam,
    )
    gradients = get_float32_weights(gradient_model)
    return float(loss), {path: -gradient for path, gradient in gradients.items() if "lora" in path}


@pytest.mark.parametrize(
    ("mesh", "quantize", "options"),
    [
        ("data=1", "mxfp4", {"accumulate": 3, "remat": True}),
        ("data=2,expert=2,tensor=2", "mxfp4", {}),
    ],
)
def test_step_updates_only_lora_params_by_their_gradients(reference_step, mesh, quantize, options):
    expected_loss, expected_updates = reference_step
    model = add_random_lora(build_model(mesh, quantize=quantize))
    initial_weights = get_float32_weights(model)
    trainer = moejax.Trainer(model, optax.sgd(1.0), **options)
    assert trainer.evaluate([(TOKENS, MASK)]) == pytest.approx(expected_loss, rel=1e-5)
    assert trainer.step((TOKENS, MASK)) == pytest.approx(expected_loss, rel=1e-5)
    assert len(expected_updates) == 2 * 8 - 1  # the up projection shares the gate's A matrix
    assert_weights_close(compute_updates(model, initial_weights), expected_updates, 1e-4)


@pytest.mark.slow
def test_full_bfloat16_training_accumulates_small_updates_and_shards_state():
    model = build_model("data=2,expert=2,tensor=2", "bfloat16")
    initial_weights = get_float32_weights(model)
    trainer = moejax.Trainer(model, optax.adam(1e-4))
    losses = [trainer.step((TOKENS,)) for _ in range(30)]
    assert losses[-1] < losses[0] - 0.3
    assert {weight.dtype.name for weight in jax.tree.leaves(model)} == {"bfloat16"}
    # Near 1, the spacing of bfloat16 is 0.004, which is 40 times the learning rate.
    assert compute_updates(model, initial_weights)["model/norm/kernel"].any()
    assert count_device_bytes(trainer.state) < count_bytes(trainer.state) / 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(1e-2, min_dim_size_to_factor=2),
        optax.lbfgs(),
        optax.MultiSteps(optax.lion(1e-2), 2),
    ],
    ids=["adafactor", "lbfgs", "multisteps"],
)
def test_trainer_supports_any_optax_optimizer(optimizer):
    model = add_random_lora(build_model("expert=2"), "experts")
    initial_weights = get_float32_weights(model)
    trainer = moejax.Trainer(model, optimizer)
    losses = [trainer.step((TOKENS,)) for _ in range(4)]
    assert losses[-1] < losses[0]
    lora_paths = {path for path in initial_weights if "lora" in path}
    assert compute_updates(model, initial_weights).keys() == lora_paths


@pytest.mark.slow
def test_new_adapter_leaves_logits_unchanged():
    model = build_model("expert=2")
    moejax.add_lora(model, "experts")
    np.testing.assert_allclose(model(TOKENS), build_model("expert=2")(TOKENS), atol=1e-5)


@pytest.mark.slow
def test_load_balancing_loss_routes_tokens_to_idle_experts():
    def measure_favored_fraction(balance):
        model = build_model()
        model.model.layers[0].mlp.router.bias[...] += np.where(np.arange(8) < 4, 3, 0)
        moejax.add_lora(model, "router")
        trainer = moejax.Trainer(model, optax.adam(1e-2), balance=balance)
        for _ in range(30):
            trainer.step((TOKENS,))
        return (moejax.trace(model, TOKENS).experts[0] < 4).mean()

    assert measure_favored_fraction(10.0) < 0.65
    assert measure_favored_fraction(0.0) > 0.65


def test_step_with_non_finite_loss_leaves_model_unchanged():
    model = add_random_lora(build_model(), "v_proj")
    embedding = model.model.embed_tokens.embedding
    embedding[...] = embedding[...].at[0].set(np.nan)
    initial_weights = get_float32_weights(model)
    trainer = moejax.Trainer(model, optax.adam(1e-3))
    with pytest.raises(moejax.MoejaxError, match="not finite at step 1"):
        trainer.step((np.zeros_like(TOKENS),))
    assert_trees_equal(get_float32_weights(model), initial_weights)
    first_loss = trainer.step((TOKENS | 1,))
    assert trainer.step((TOKENS | 1,)) < first_loss


def test_step_with_non_finite_update_leaves_model_unchanged():
    model = add_random_lora(build_model(), "v_proj")
    initial_weights = get_float32_weights(model)
    with pytest.raises(moejax.MoejaxError, match="not finite at step 1"):
        moejax.Trainer(model, optax.sgd(lambda count: 1e-3 / count)).step((TOKENS,))
    assert_trees_equal(get_float32_weights(model), initial_weights)


def test_sigint_during_step_keeps_state_consistent(monkeypatch):
    trainer = moejax.Trainer(add_random_lora(build_model(), "v_proj"), optax.adam(1e-3))
    compiled_step = trainer.compile_step(4, 16)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run_step_with_interrupt(*operands):
        output = compiled_step(*operands)
        signal.raise_signal(signal.SIGINT)
        return output

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "compile_step", lambda *_: run_step_with_interrupt)
        trainer.step((TOKENS,))
    signal.signal(signal.SIGINT, previous_handler)
    trainer.step((TOKENS,))
    assert trainer.steps == 2
    assert trainer.state["optimizer"][0].count == 2


@pytest.mark.slow
def test_compile_step_enables_remat_or_raises_when_memory_is_short(monkeypatch):
    model = moejax.abstract_model(moejax.GptOssConfig.tiny(num_hidden_layers=4), mesh="data=1")
    moejax.add_lora(model, "v_proj")

    def compile_with_limit(free_bytes, **options):
        set_free_bytes(monkeypatch, free_bytes)
        trainer = moejax.Trainer(model, optax.adam(1e-3), **options)
        return trainer.compile_step(8, 2048).memory_analysis().temp_size_in_bytes, trainer.remat

    temp_bytes, remat = compile_with_limit(1e12)
    assert not remat
    _, remat = compile_with_limit(0.8 * temp_bytes)
    assert remat
    with pytest.raises(moejax.MoejaxError, match="too large.*raise accumulate.*or use remat=True"):
        compile_with_limit(0.8 * temp_bytes, remat=False)
    with pytest.raises(moejax.MoejaxError, match="for its weights and optimizer.*--quantize"):
        compile_with_limit(1e6)


@pytest.mark.exhaustive
def test_adapter_on_quantized_20b_fits_24_gb(monkeypatch):
    set_free_bytes(monkeypatch, 22e9)
    model = moejax.abstract_model(moejax.GptOssConfig(), mesh="data=1", quantize="mxfp4")
    moejax.add_lora(model, "attention,router,experts")
    compiled_step = moejax.Trainer(model, optax.adamw(1e-4), remat=True).compile_step(1, 2048)
    assert compiled_step.memory_analysis().temp_size_in_bytes < 3e9


def test_trainer_rejects_quantized_weights_without_adapter():
    with pytest.raises(moejax.MoejaxError, match="train an adapter over them, .*convert --expand"):
        moejax.Trainer(build_model(quantize="mxfp4"), optax.sgd(1.0))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"targets": "expert"}, "the target 'expert' matches nothing: use attention, experts"),
        ({"targets": []}, "matches nothing"),
        ({"rank": 0}, "rank must be"),
        ({"rank": None}, "rank must be"),
        ({"alpha": float("nan")}, "alpha must be"),
    ],
)
def test_add_lora_rejects_invalid_options(options, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.add_lora(moejax.abstract_model(CONFIG), **options)
