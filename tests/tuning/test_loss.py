"""`token_logprobs`, the load-balancing loss, and a model's gradients against PyTorch's."""

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moejax
from moejax.tuning import loss as loss_module
from tests.support.cases import DATA_DIRECTORY, make_loss_mask, make_prompts, subsample_array
from tests.support.helpers import (
    assert_weights_close,
    compute_gradients,
    list_meshes,
    mark_sweep_cases,
)

THREE_AXIS_MESH = "data=2,expert=2,tensor=2"
LAYOUTS = [
    ("data=1", "cpu"),
    ("data=1", "portable"),
    (THREE_AXIS_MESH, "portable"),
    *((mesh, "cpu") for mesh in list_meshes(8)),
]
TOKENS = np.random.RandomState(0).randint(512, size=(2, 21))


def parametrize_layouts(case_names, **tiers):
    cases = [(name, *layout) for name in case_names for layout in LAYOUTS]
    return pytest.mark.parametrize(("case", "mesh", "kernels"), mark_sweep_cases(cases, **tiers))


def read_golden_values(case, *, adapter):
    """Returns PyTorch's loss and weight gradients, or with `adapter` its logits and LoRA's."""
    arrays = {
        key.removeprefix(f"{case}/"): value
        for key, value in np.load(DATA_DIRECTORY / "gradients.npz").items()
        if key.startswith(f"{case}/")
    }
    loss = arrays.pop("loss")
    logits = arrays.pop("adapted_logits")
    gradients = {name: array for name, array in arrays.items() if ("lora" in name) == adapter}
    return logits if adapter else loss, gradients


def make_loss_function(case, **options):
    token_ids = make_prompts(case)
    mask = make_loss_mask(case)

    def compute_loss(model):
        return -moejax.token_logprobs(model, token_ids, mask, **options).sum() / mask[:, 1:].sum()

    return compute_loss


def read_subsamples(path):
    return {name: subsample_array(array) for name, array in load_file(path).items()}


@parametrize_layouts(
    ["odd", "granite"],
    slow=[
        ("odd", "data=1", "cpu"),
        ("odd", THREE_AXIS_MESH, "portable"),
        ("granite", "data=1", "portable"),
        ("granite", THREE_AXIS_MESH, "cpu"),
    ],
)
def test_weight_gradients_match_pytorch(make_checkpoint, tmp_path, case, mesh, kernels):
    model = moejax.load(make_checkpoint(case), mesh=mesh, kernels=kernels, dtype="float32")
    loss, gradient_model = compute_gradients(make_loss_function(case), model)
    expected_loss, expected_gradients = read_golden_values(case, adapter=False)
    moejax.save(gradient_model, tmp_path, format="safetensors")
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_weights_close(read_subsamples(tmp_path / "model.safetensors"), expected_gradients, 1e-4)


@parametrize_layouts(
    ["mxfp4", "granite", "odd"],
    quick=[("mxfp4", "data=1", "cpu"), ("granite", "data=1", "cpu")],
    slow=[
        ("mxfp4", "data=1", "portable"),
        ("mxfp4", THREE_AXIS_MESH, "cpu"),
        ("odd", "data=1,expert=2,tensor=4", "cpu"),
        ("granite", THREE_AXIS_MESH, "portable"),
    ],
)
def test_adapter_gradients_match_peft(make_checkpoint, tmp_path, case, mesh, kernels):
    """PEFT wrote these adapters, and ran the MXFP4 case on dequantized weights."""
    options = {"mesh": mesh, "kernels": kernels, "dtype": "float32"}
    model = moejax.load(make_checkpoint(case), adapter=DATA_DIRECTORY / "peft" / case, **options)
    expected_logits, expected_gradients = read_golden_values(case, adapter=True)
    np.testing.assert_allclose(model(make_prompts(case))[:, -4:], expected_logits, atol=1e-4)
    compute_loss = make_loss_function(case, remat=mesh != THREE_AXIS_MESH)
    _, gradient_model = compute_gradients(compute_loss, model, nnx.LoRAParam)
    moejax.save_adapter(gradient_model, tmp_path)
    gradients = read_subsamples(tmp_path / "adapter_model.safetensors")
    assert_weights_close(gradients, expected_gradients, 1e-4)


def test_chunked_logprobs_match_full_logits(tiny_model, monkeypatch):
    monkeypatch.setattr(loss_module, "_MAX_CHUNK_LOGITS", 0)
    monkeypatch.setattr(loss_module, "_MIN_CHUNK_SIZE", 7)
    logits = np.asarray(tiny_model(TOKENS), "f8")[:, :-1]
    all_logprobs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    target_logprobs = np.take_along_axis(all_logprobs, TOKENS[:, 1:, None], 2)[..., 0]
    expected = np.pad(target_logprobs, ((0, 0), (1, 0)))
    np.testing.assert_allclose(moejax.token_logprobs(tiny_model, TOKENS), expected, atol=1e-4)
    for mask in (TOKENS % 3 == 0, TOKENS < 0):
        logprobs = moejax.token_logprobs(tiny_model, TOKENS, mask)
        np.testing.assert_allclose(logprobs, np.where(mask, expected, 0), atol=1e-4)


def test_packed_sequences_match_separate_sequences(tiny_model):
    segments = np.array([[0] * 3 + [1] * 12 + [2] * 6, [5] * 10 + [0] * 2 + [5] * 9])
    logprobs = np.asarray(moejax.token_logprobs(tiny_model, TOKENS, segments=segments))
    assert not logprobs[segments == 0].any()
    for index in np.s_[:1, 3:15], np.s_[:1, 15:], np.s_[1:, :10], np.s_[1:, 12:]:
        expected = moejax.token_logprobs(tiny_model, TOKENS[index])
        np.testing.assert_allclose(logprobs[index], expected, atol=1e-4)


def test_token_logprobs_never_materializes_all_logits():
    config = moejax.GptOssConfig.tiny(vocab_size=201088, num_hidden_layers=1)
    model = moejax.abstract_model(config, mesh="data=1")
    tokens = np.zeros((4, 1024), "i4")
    grad_function = jax.jit(jax.grad(lambda model: moejax.token_logprobs(model, tokens).sum()))
    temp_bytes = grad_function.lower(model).compile().memory_analysis().temp_size_in_bytes
    assert temp_bytes < 4 * tokens.size * config.vocab_size / 5


@pytest.mark.slow
def test_gradients_with_idle_experts_and_padding_match_across_meshes():
    def compute_selected_gradients(mesh):
        config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
        model = moejax.random_model(config, mesh=mesh, dtype="float32")
        model.model.layers[0].mlp.router.bias[...] += np.where(np.arange(8) < 4, 100, 0)
        mask = np.arange(21) < [[9], [0]]
        _, gradient_model = compute_gradients(
            lambda model: moejax.token_logprobs(model, TOKENS, mask).sum(), model
        )
        return {
            "bias": gradient_model.model.layers[0].mlp.experts.down_proj.bias[...],
            "embedding": gradient_model.model.embed_tokens.embedding[...],
        }

    expected = compute_selected_gradients("data=1")
    assert not expected["bias"][4:].any()
    assert expected["bias"][:4].all()
    assert_weights_close(compute_selected_gradients("data=2,expert=4"), expected, 1e-5)


def test_load_balancing_loss_is_one_for_uniform_routing_and_ignores_padding():
    token_mask = np.array([[True, True, False]])
    uniform_layer = {
        "router_logits": np.zeros((1, 3, 4)),
        "experts": np.array([[[0, 1], [2, 3], [-1, -1]]]),
    }
    skewed_layer = {
        "router_logits": np.log([[[0.5, 0.3, 0.1, 0.1]] * 2 + [[9, 1, 1, 1]]]),
        "experts": np.array([[[0, 1], [0, 1], [-1, -1]]]),
    }
    compute_loss = loss_module._compute_load_balancing_loss
    assert compute_loss([uniform_layer], token_mask) == pytest.approx(1)
    expected = (1 + 4 * 0.8 / 2) / 2
    assert compute_loss([uniform_layer, skewed_layer], token_mask) == pytest.approx(expected)


def test_token_logprobs_rejects_mask_of_another_shape(tiny_model):
    expected_message = r"mask has shape \[2, 20\], but tokens has shape \[2, 21\]"
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.token_logprobs(tiny_model, TOKENS, TOKENS[:, 1:])
