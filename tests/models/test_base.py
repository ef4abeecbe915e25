"""`LanguageModel` as an NNX module: transformations, meshes, gradients and its `repr`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.utils.memory import count_bytes
from moejax.utils.pytree import get_variables
from tests.support.helpers import assert_trees_equal, get_float32_weights

TOKENS = np.arange(24).reshape(2, 12)


def make_model(mesh="data=1", **options):
    return moejax.random_model(moejax.GptOssConfig.tiny(), mesh=mesh, dtype="float32", **options)


def test_random_weights_vary_and_depend_only_on_seed():
    weights = get_float32_weights(make_model())
    assert all(array.std() > 0.005 for array in weights.values())
    assert weights["model/layers/0/self_attn/sinks"].std() > 1
    sharded_model = make_model("expert=2,tensor=4", quantize="mxfp4")
    assert_trees_equal(get_float32_weights(sharded_model), weights)
    reseeded_weights = get_float32_weights(make_model(seed=1))
    assert all((reseeded_weights[path] != weights[path]).any() for path in weights)


def test_model_supports_split_jit_and_repr():
    model = make_model("expert=2", quantize="mxfp4")
    expected = model(TOKENS)
    np.testing.assert_array_equal(nnx.merge(*nnx.split(model))(TOKENS), expected)
    jitted_logits = nnx.jit(lambda model, tokens: model(tokens))(model, TOKENS)
    np.testing.assert_allclose(jitted_logits, expected, atol=1e-5)
    assert "QuantizedParam" in repr(model.model)
    assert "sinks" in repr(model.model)


def test_repr_lists_shapes_dtypes_sizes_and_sharding():
    model = moejax.abstract_model(moejax.GptOssConfig(), mesh="expert=4,tensor=2", quantize="mxfp4")
    title, *rows = (" ".join(line.split()) for line in repr(model).splitlines())
    assert title.startswith("GptOss: 20,914,757,184 parameters in 13.76 GB, 1.73 GB on each device")
    assert len(rows) < 40
    assert "layers[0-23] 0.48 GB 59.85 MB" in rows
    # 32 x 2880 x 2880 values at 17 bytes for each 32, and 201088 x 2880 at 2 bytes each.
    assert "kernel [32, 2880, 2880] mxfp4 expert, -, tensor 0.14 GB 17.63 MB" in rows
    assert "lm_head.kernel [2880, 201088] bfloat16 -, tensor+expert 1.16 GB 0.14 GB" in rows


@pytest.mark.parametrize("is_tied", [False, True])
def test_output_head_is_pytree_of_only_its_weight(is_tied):
    model = moejax.abstract_model(moejax.GptOssConfig.tiny(tie_word_embeddings=is_tied))
    expected_shape = (512, 64) if is_tied else (64, 512)
    assert [leaf.shape for leaf in jax.tree.leaves(model.output_head)] == [expected_shape]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "quantize"), [("data=2,expert=2,tensor=2", None), ("tensor=4", "mxfp4")]
)
def test_gradients_match_across_meshes_and_match_finite_difference(mesh, quantize):
    def compute_loss(model):
        return jnp.sin(model(TOKENS)).mean()

    def compute_gradients(model):
        flat_state = nnx.to_flat_state(nnx.jit(nnx.grad(compute_loss))(model))
        return {"/".join(map(str, path)): np.asarray(grad[...]) for path, grad in flat_state}

    model = make_model()
    expected = compute_gradients(model)
    actual = compute_gradients(make_model(mesh, quantize=quantize))
    assert len(actual) == len(expected) - (6 if quantize else 0)  # quantized weights are frozen
    for path, gradient in actual.items():
        np.testing.assert_allclose(gradient, expected[path], atol=1e-6, err_msg=path)

    path = "model/layers/1/mlp/experts/up_proj/bias"
    initial_loss = compute_loss(model)
    get_variables(model)[path][...] += 10 * expected[path]
    expected_change = 10 * (expected[path] ** 2).sum()
    assert compute_loss(model) - initial_loss == pytest.approx(expected_change, rel=0.05)


def test_jax_mesh_accepts_subset_of_axes_in_any_order():
    mesh = jax.make_mesh((2, 4), ("tensor", "expert"), devices=jax.devices()[:8])
    model = make_model(mesh)
    kernel = model.model.layers[0].mlp.experts.gate_proj.kernel[...]
    assert kernel.addressable_shards[0].data.shape == (2, 64, 32)
    np.testing.assert_allclose(model(TOKENS), make_model()(TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("num_experts", "expected_shape"),
    [(32, (1, 16, 1)), (8, (1, 8, 2)), (6, (1, 2, 8)), (5, (2, 1, 8))],
)
def test_default_mesh_uses_every_device(num_experts, expected_shape):
    model = moejax.abstract_model(moejax.GptOssConfig.tiny(num_local_experts=num_experts))
    assert tuple(model.mesh.shape.values()) == expected_shape


@pytest.mark.slow
def test_caller_set_mesh_does_not_change_results():
    expected = make_model()(TOKENS)
    mesh = jax.make_mesh((4, 2), ("expert", "tensor"), devices=jax.devices()[:8])
    with jax.set_mesh(mesh):
        model = make_model(mesh)
        eager_logits = model(TOKENS)
        jitted_logits = nnx.jit(lambda model: model(TOKENS))(model)
        other_mesh_logits = make_model("data=2")(TOKENS)
        completions = moejax.Engine(model).generate(TOKENS, max_tokens=1)
    for logits in (eager_logits, jitted_logits, other_mesh_logits):
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    expected_tokens = expected[:, -1:].argmax(-1).tolist()
    assert [completion.tokens for completion in completions] == expected_tokens


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "portable"])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_x64_mode_does_not_change_results(kernels):
    model = moejax.random_model(moejax.GptOssConfig.tiny(), mesh="data=1", kernels=kernels)
    sampling_params = {"max_tokens": 3, "temperature": 1, "top_p": 0.9, "seed": 0}
    expected_logits = model(TOKENS)
    expected_completions = moejax.Engine(model).generate(TOKENS, **sampling_params)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(model(TOKENS), expected_logits, strict=True)
        assert moejax.Engine(model).generate(TOKENS, **sampling_params) == expected_completions


def test_eval_shape_of_full_size_random_model_allocates_no_weights():
    model = nnx.eval_shape(lambda: moejax.random_model(moejax.GptOssConfig(), mesh="data=1"))
    assert count_bytes(model) == 2 * 20_914_757_184
