"""Logits and greedy tokens match those of transformers, on every backend and mesh."""

import itertools

import jax
import numpy as np
import pytest

import moejax
from moejax.ops.registry import record_kernels
from moejax.ops.testing import get_expected_matmul_kernel
from moejax.quant.scheme import MXFP4
from tests.support.cases import TINY_DIRECTORY, make_prompts
from tests.support.helpers import INTERPRETED_KERNELS, list_meshes, mark_sweep_cases
from tests.support.kernels import ACCELERATOR_KERNELS, resolve_kernels

CPU_BACKENDS = ["cpu", "portable"]
SINGLE_DEVICE_MESH = "data=1,expert=1,tensor=1"

cpu_backends = pytest.mark.parametrize("kernels", CPU_BACKENDS)


def assert_parity(model, input_ids, expected_logits, expected_tokens, **engine_options):
    """Checks one uncached pass over the prompt and the expected tokens, and then generation."""
    prompt_len = input_ids.shape[1]
    logits = np.asarray(model(np.concatenate([input_ids, expected_tokens], axis=1)))
    assert logits.dtype == np.float32
    prompt_logits = logits[:, prompt_len - expected_logits.shape[1] : prompt_len]
    assert np.abs(prompt_logits - expected_logits).max() < 1e-3
    np.testing.assert_array_equal(logits[:, prompt_len - 1 : -1].argmax(-1), expected_tokens)
    engine = moejax.Engine(model, **engine_options)
    completions = engine.generate(input_ids, max_tokens=expected_tokens.shape[1], ignore_eos=True)
    assert [completion.tokens for completion in completions] == expected_tokens.tolist()


def assert_model_ran_kernels(selections, kernels, *, is_quantized):
    """Asserts that a small model's experts and attention selected the backend's kernels."""
    layout = MXFP4 if is_quantized else "unquantized"
    expert_kernel = get_expected_matmul_kernel(kernels, layout, (2, 64, 64))
    assert expert_kernel in {selection.implementation for selection in selections}
    if kernels not in ("auto", "portable"):
        attention_selections = [
            selection for selection in selections if selection.op.endswith("attention")
        ]
        assert attention_selections
        assert not any(selection.is_fallback for selection in attention_selections)


def list_tiny_checkpoint_cases():
    return mark_sweep_cases(
        itertools.product(list_meshes(1, 2, 4, 8), CPU_BACKENDS),
        quick=[(SINGLE_DEVICE_MESH, "cpu"), ("data=2,expert=2,tensor=2", "cpu")],
        slow=[
            (SINGLE_DEVICE_MESH, "portable"),
            ("data=8,expert=1,tensor=1", "cpu"),
            ("data=1,expert=8,tensor=1", "portable"),
            ("data=1,expert=1,tensor=8", "cpu"),
        ],
    )


def list_random_config_cases():
    """Each config runs both backends on one device and on eight. They share the other meshes."""
    unquantized_names = ["square", "odd", "granite"]
    eight_device_mesh = "data=1,expert=2,tensor=4"
    common_meshes = [SINGLE_DEVICE_MESH, eight_device_mesh]
    cases = list(itertools.product([*unquantized_names, "mxfp4"], common_meshes, CPU_BACKENDS))
    other_meshes = [mesh for mesh in list_meshes(2, 4, 8) if mesh not in common_meshes]
    for index, mesh in enumerate(other_meshes):
        cases.append((unquantized_names[index % 3], mesh, CPU_BACKENDS[index % 2]))
        cases.append(("mxfp4", mesh, CPU_BACKENDS[(index + 1) % 2]))
    return mark_sweep_cases(
        cases,
        quick=[("mxfp4", SINGLE_DEVICE_MESH, "cpu")],
        slow=[
            ("square", SINGLE_DEVICE_MESH, "cpu"),
            ("odd", SINGLE_DEVICE_MESH, "portable"),
            ("odd", eight_device_mesh, "cpu"),
            ("granite", eight_device_mesh, "cpu"),
            ("mxfp4", eight_device_mesh, "portable"),
        ],
    )


@pytest.fixture
def check_case(make_checkpoint, transformers_golden):
    """A function that loads one of the random checkpoints, and asserts its parity."""

    def load_and_compare_case(name, mesh, kernels, **engine_options):
        model = moejax.load(make_checkpoint(name), mesh=mesh, dtype="float32", kernels=kernels)
        expected_logits = transformers_golden[f"{name}/logits"]
        expected_tokens = transformers_golden[f"{name}/greedy"]
        assert_parity(model, make_prompts(name), expected_logits, expected_tokens, **engine_options)

    return load_and_compare_case


@pytest.mark.parametrize(("mesh", "kernels"), list_tiny_checkpoint_cases())
def test_tiny_checkpoint_matches_transformers_in_each_format(tiny_golden, mesh, kernels):
    golden_arrays = [tiny_golden[name] for name in ("input_ids", "logits", "greedy")]
    for directory in ("tensorstore", "tensorstore-newest", "hf"):
        model = moejax.load(TINY_DIRECTORY / directory, mesh=mesh, dtype="float32", kernels=kernels)
        assert_parity(model, *golden_arrays)


@pytest.mark.parametrize(("name", "mesh", "kernels"), list_random_config_cases())
def test_random_config_matches_transformers(check_case, name, mesh, kernels):
    check_case(name, mesh, kernels, chunk_size=16)


@pytest.mark.parametrize(
    "kernels", [pytest.param("cpu", marks=pytest.mark.slow), *INTERPRETED_KERNELS]
)
def test_quantized_model_matches_transformers_through_kernels(
    make_checkpoint, transformers_golden, kernels
):
    model = moejax.load(make_checkpoint("mxfp4"), mesh="data=1", dtype="float32", kernels=kernels)
    expected_logits = transformers_golden["mxfp4/logits"][:1]
    expected_tokens = transformers_golden["mxfp4/greedy"][:1, :3]
    with record_kernels() as selections:
        assert_parity(model, make_prompts("mxfp4")[:1], expected_logits, expected_tokens)
    assert_model_ran_kernels(selections, kernels, is_quantized=True)


@pytest.mark.parametrize("accelerator_kernels", ACCELERATOR_KERNELS)
@pytest.mark.parametrize("name", ["square", "odd", "granite", "mxfp4", "long"])
def test_random_config_matches_transformers_on_accelerator(check_case, name, accelerator_kernels):
    kernels = resolve_kernels(accelerator_kernels)
    chunk_size = 300 if name == "long" else 16
    with record_kernels() as selections:
        check_case(name, "data=1", kernels, chunk_size=chunk_size)
    assert_model_ran_kernels(selections, kernels, is_quantized=name == "mxfp4")
    if jax.device_count() > 1:
        check_case(name, None, kernels, chunk_size=chunk_size)  # The default mesh of all devices.


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [pytest.param("tensor=16", marks=pytest.mark.exhaustive), None])
def test_eight_kv_heads_match_transformers_on_sixteen_devices(check_case, mesh):
    check_case("eight-kv-heads", mesh, "auto")


@pytest.mark.slow
@cpu_backends
def test_long_sequence_matches_transformers_across_windows_and_pages(check_case, kernels):
    check_case("long", "data=1", kernels, chunk_size=300)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [*CPU_BACKENDS, *ACCELERATOR_KERNELS])
def test_bfloat16_is_as_accurate_as_transformers(
    make_checkpoint, transformers_golden, tiny_golden, kernels
):
    def measure_median_error(directory, input_ids, float32_logits):
        model = moejax.load(directory, mesh="data=1", kernels=resolve_kernels(kernels))
        return np.median(np.abs(model(input_ids) - float32_logits))

    errors = [
        measure_median_error(
            make_checkpoint("square", seed),
            make_prompts("square", seed),
            transformers_golden[f"seed{seed}/logits"],
        )
        for seed in range(5)
    ]
    transformers_errors = [transformers_golden[f"seed{seed}/bfloat16_error"] for seed in range(5)]
    assert np.median(errors) <= 1.25 * np.median(transformers_errors)
    tiny_error = measure_median_error(
        TINY_DIRECTORY / "tensorstore", tiny_golden["input_ids"], tiny_golden["logits"]
    )
    assert tiny_error <= 1.25 * transformers_golden["tiny/bfloat16_error"]
