"""`finetune`, and how a resumed run recognizes its optimizer."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import moejax
from moejax.tuning.run import TrainingOptions
from moejax.tuning.step import TrainStep
from tests.support.helpers import assert_weights_close, get_float32_weights

CONFIG = moejax.GptOssConfig.tiny(eos_token_id=7)


def find_constants(optimizer):
    train_step = TrainStep(["w"], optax.with_extra_args_support(optimizer), balance=0.0)
    return train_step.find_optimizer_constants({"w": np.zeros((2, 3), np.float32)})


def test_finetune_has_the_defaults_of_the_command():
    parameters = inspect.signature(moejax.finetune).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert defaults == dataclasses.asdict(TrainingOptions())


def test_optimizer_literals_match_existing_checkpoints():
    assert find_constants(optax.sgd(0.5, momentum=0.25)).literals == [0.0, 0.25, 0.5]


@pytest.mark.parametrize(
    "build_optimizer",
    [
        optax.adamw,
        lambda rate: optax.sgd(jnp.array(rate)),
        lambda rate: optax.MultiSteps(optax.sgd(optax.linear_schedule(rate, 0.0, 10)), 2),
    ],
    ids=["float", "array", "nested-schedule"],
)
def test_optimizer_constants_distinguish_learning_rates(build_optimizer):
    expected = find_constants(build_optimizer(0.3))
    assert find_constants(build_optimizer(0.3)) == expected
    assert find_constants(build_optimizer(0.4)) != expected


@pytest.mark.slow
def test_finetune_resumes_from_step_zero_and_on_another_mesh(tmp_path, monkeypatch):
    """The optimizer's state includes a random key, which must be restored too."""
    records = [{"tokens": list(range(n, n + 16))} for n in range(8)]
    get_batch = moejax.Batches.get_batch

    def build_model(mesh):
        model = moejax.random_model(CONFIG.truncate_layers(1), mesh=mesh, dtype="float32")
        moejax.add_lora(model, "down_proj", rank=np.int64(4))
        return model

    def train_model(model, name, learning_rate=0.9):
        noise = optax.add_noise(1e-4, 0.5, jax.random.key(1))
        optimizer = optax.chain(noise, optax.sgd(learning_rate, 0.8))
        options = {"steps": np.int64(3), "every": 2, "batch_size": 2, "pack": False}
        moejax.finetune(model, records, optimizer=optimizer, checkpoints=tmp_path / name, **options)
        return get_float32_weights(model)

    def interrupt_run(model, failing_step):
        def get_batch_or_fail(batches, step):
            if step == failing_step:
                raise InterruptedError
            return get_batch(batches, step)

        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(moejax.Batches, "get_batch", get_batch_or_fail)
            train_model(model, "interrupted")

    expected = train_model(build_model("data=1"), "uninterrupted")
    model = build_model("data=1")
    interrupt_run(model, failing_step=1)  # before the first checkpoint of an update
    interrupt_run(model, failing_step=2)  # after it
    with pytest.raises(moejax.MoejaxError, match="differs in its optimizer's settings"):
        train_model(model, "interrupted", learning_rate=0.7)
    assert_weights_close(train_model(build_model("data=2,expert=2"), "interrupted"), expected, 1e-5)
