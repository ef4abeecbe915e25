"""Compares each backend of the local devices with the ops' reference implementations."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moejax.generation.engine import Engine
from moejax.loading.abstract import abstract_model, replace_kernels
from moejax.loading.load import random_model
from moejax.models.base import LanguageModel
from moejax.models.config import Config
from moejax.ops import testing
from moejax.ops.attention import attention, paged_attention, reference_attention
from moejax.ops.matmul import grouped_matmul, reference_matmul
from moejax.ops.registry import Kernels, record_kernels
from moejax.quant.scheme import MXFP4, Scheme

_CHUNK_SIZE = 512
_BATCH_SIZE = 32
_CACHE_LENGTH = 4096
_MAX_EXPERTS = 16  # Enough that a decode step leaves most experts inactive.
_NUM_GREEDY_TOKENS = 8
# Each weight layout, and whether the weights are a stack of experts.
_MATMUL_LAYOUTS: list[tuple[testing.WeightLayout, bool]] = [
    (MXFP4, True),
    (Scheme("affine", 3, 64, symmetric=False), True),
    (Scheme("affine", 8, 32), False),
    ("unquantized", True),
    ("unquantized", False),
    ("transposed", False),
]
# For float32 sums of thousands of terms, in any order and on tensor cores.
_FLOAT32_TOLERANCE = 1e-4
_BFLOAT16_ROUNDING_TOLERANCE = 2**-8
_BFLOAT16_ATTENTION_TOLERANCE = 2**-7  # Both a probability and the result may be rounded.
_LOGITS_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class CheckCase:
    """One comparison, which is repeated for each backend.

    Attributes:
        name: The description that the report shows.
        run: Computes the result with the given `kernels`.
        get_expected_kernel: Returns the kernel that `run` must select, or "xla" if there is none.
        expected: The reference result.
        tolerance: The maximum error, relative to the largest expected value.
        postprocess: Converts the result to the form of `expected`. Its op calls are not recorded.
    """

    name: str
    run: Callable[[Kernels], Any]
    get_expected_kernel: Callable[[Kernels], str]
    expected: Any
    tolerance: float
    postprocess: Callable[[Any], Any] = lambda result: result


class CheckResult(TypedDict):
    """The outcome of one case on one backend, as `moejax check --json` reports it.

    Attributes:
        case: The name of the case.
        kernels: The backend.
        status: "not supported" means that the backend has no kernel for the case, and that the
            XLA fallback gave a correct result.
        passed: Whether `status` is not "failed".
        implementations: The kernels that ran, and "xla" if any base op fell back.
        error: The relative error, or None if the case raised an exception.
        tolerance: The maximum accepted error.
        failure: The exception, or a message that names the kernel that did not run.
    """

    case: str
    kernels: Kernels
    status: Literal["ok", "not supported", "failed"]
    passed: bool
    implementations: list[str]
    error: float | None
    tolerance: float
    failure: str | None


def run_checks(
    config: Config, backends: Sequence[Kernels], mesh: str | None
) -> Iterator[CheckResult]:
    """Yields the result of each case on each backend as it finishes, at the sizes of `config`."""
    for case in _build_cases(config, mesh):
        for kernels in backends:
            yield _run_case(case, kernels)


def _run_case(case: CheckCase, kernels: Kernels) -> CheckResult:
    error = None
    failure = None
    try:
        with record_kernels() as selections:
            output = case.run(kernels)
        errors = jax.tree.map(
            testing.compute_relative_error, case.postprocess(output), case.expected
        )
        error = float(np.max(jax.tree.leaves(errors)))
    except Exception as exception:  # A kernel's compiler may raise any exception.
        failure = f"{type(exception).__name__}: {exception}"

    # A fused op's reference is described by the base ops that it calls.
    implementations = {selection.implementation for selection in selections} - {"reference"}
    expected_kernel = case.get_expected_kernel(kernels)
    if failure is None and expected_kernel != "xla" and expected_kernel not in implementations:
        failure = f"the kernel {expected_kernel} did not run"
    passed = failure is None and error is not None and error <= case.tolerance
    is_unsupported = kernels != "portable" and implementations == {"xla"}
    return CheckResult(
        case=case.name,
        kernels=kernels,
        status="failed" if not passed else "not supported" if is_unsupported else "ok",
        passed=passed,
        implementations=sorted(implementations),
        error=error,
        tolerance=case.tolerance,
        failure=failure,
    )


def _build_cases(config: Config, mesh: str | None) -> Iterator[CheckCase]:
    for dtype in (jnp.bfloat16, jnp.float32):
        for layout, has_experts in _MATMUL_LAYOUTS:
            yield from _build_matmul_cases(config, dtype, layout, has_experts)
        yield from _build_attention_cases(config, dtype)
    yield from _build_model_cases(config, mesh)


def _build_matmul_cases(
    config: Config, dtype: DTypeLike, layout: testing.WeightLayout, has_experts: bool
) -> Iterator[CheckCase]:
    top_k = 1
    num_groups = 1
    if has_experts and config.num_local_experts:
        top_k = config.num_experts_per_tok
        num_groups = min(config.num_local_experts, _MAX_EXPERTS)
    shape = (num_groups, config.hidden_size, config.expert_intermediate_size)
    x, weights, float_weights, group_ids = testing.make_matmul_inputs(
        layout, dtype, _CHUNK_SIZE, top_k, *shape
    )
    weights, float_weights = jax.device_put((weights, float_weights))
    name = f"{layout} {'experts' if has_experts else 'matmul'}, {jnp.dtype(dtype).name}"
    get_expected_kernel = functools.partial(
        testing.get_expected_matmul_kernel, layout=layout, shape=shape
    )

    def build_matmul(kernels: Kernels) -> Callable:
        return functools.partial(grouped_matmul, transposed=layout == "transposed", kernels=kernels)

    def run_forward(num_tokens: int, kernels: Kernels) -> jax.Array:
        return jax.jit(build_matmul(kernels))(x[:num_tokens], weights, group_ids[:num_tokens])

    def run_backward(matmul: Callable, weights: Any) -> tuple[jax.Array]:
        return _build_gradient_function(matmul, 1)(
            x[:_BATCH_SIZE], weights, group_ids[:_BATCH_SIZE]
        )

    # The XLA fallback rounds dequantized affine weights to the dtype of the activations.
    is_rounded = dtype == jnp.bfloat16 and isinstance(layout, Scheme) and layout.mode == "affine"
    expected = np.asarray(jax.jit(reference_matmul)(x, float_weights, group_ids))
    for num_tokens in (1, _BATCH_SIZE, _CHUNK_SIZE):
        yield CheckCase(
            name=f"{name}, {num_tokens} x {config.hidden_size}",
            run=functools.partial(run_forward, num_tokens),
            get_expected_kernel=get_expected_kernel,
            expected=expected[:num_tokens],
            tolerance=_BFLOAT16_ROUNDING_TOLERANCE if is_rounded else _FLOAT32_TOLERANCE,
        )
    if dtype == jnp.float32:
        yield CheckCase(
            name=f"{name}, gradient",
            run=lambda kernels: run_backward(build_matmul(kernels), weights),
            get_expected_kernel=functools.partial(get_expected_kernel, is_backward=True),
            expected=run_backward(reference_matmul, float_weights),
            tolerance=_FLOAT32_TOLERANCE,
        )


def _build_attention_cases(config: Config, dtype: DTypeLike) -> Iterator[CheckCase]:
    window = getattr(config, "sliding_window", None)
    build_case = functools.partial(_build_attention_case, config, dtype)
    build_paged_case = functools.partial(_build_paged_attention_case, config, dtype)
    decode_rows = [(_CACHE_LENGTH - 1, 1), (0, 1), (63, 1), (64, 1)]
    yield build_paged_case("decode", decode_rows[:1], num_tokens=1)
    yield build_paged_case("batched decode", [*decode_rows * 2, (0, 0)], num_tokens=16)
    mixed_rows = [*decode_rows, (_CACHE_LENGTH // 2, _CHUNK_SIZE - 9)]
    yield build_paged_case("mixed step", mixed_rows, num_tokens=_CHUNK_SIZE)
    if window:
        yield build_paged_case("windowed step", mixed_rows, num_tokens=_CHUNK_SIZE, window=window)
    yield build_case("whole prompt", (1, _CHUNK_SIZE, _CHUNK_SIZE))
    if window:
        yield build_case("windowed prefill", (1, _CHUNK_SIZE, _CHUNK_SIZE + window), window=window)
    if dtype == jnp.float32:
        yield build_case(
            "gradients", (1, _CHUNK_SIZE, _CHUNK_SIZE), window=window, is_backward=True
        )


def _build_paged_attention_case(
    config: Config, dtype: DTypeLike, name: str, rows: Sequence[tuple[int, int]], **options: Any
) -> CheckCase:
    """Builds one case. `rows` and `options` are those of `make_paged_attention_case`."""
    head_sizes = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    operands, expected = testing.make_paged_attention_case(dtype, rows, head_sizes, **options)
    return CheckCase(
        name=f"attention, {jnp.dtype(dtype).name}, {name}",
        run=lambda kernels: jax.jit(paged_attention, static_argnums=1)(operands, kernels),
        get_expected_kernel=functools.partial(
            testing.get_expected_paged_attention_kernel, operands=operands
        ),
        expected=expected,
        tolerance=_FLOAT32_TOLERANCE if dtype == jnp.float32 else _BFLOAT16_ATTENTION_TOLERANCE,
    )


def _build_attention_case(
    config: Config,
    dtype: DTypeLike,
    name: str,
    shape: tuple[int, int, int],
    *,
    window: int | None = None,
    is_backward: bool = False,
) -> CheckCase:
    """Builds one case. `shape` is `(batch, query_len, kv_len)`."""
    inputs = testing.make_attention_inputs(
        dtype, *shape, config.num_attention_heads, config.num_key_value_heads, config.head_dim
    )

    def jit_attention(function: Callable, **options: Any) -> Callable:
        op = functools.partial(function, scale=config.head_dim**-0.5, window=window, **options)
        return _build_gradient_function(op, len(inputs)) if is_backward else jax.jit(op)

    def get_expected_kernel(kernels: Kernels) -> str:
        return testing.get_expected_attention_kernel(kernels, *inputs[:2], is_backward=is_backward)

    query, keys, values, sinks = (array.astype(np.float32) for array in inputs)
    run_reference = jit_attention(reference_attention)
    return CheckCase(
        name=f"attention, {jnp.dtype(dtype).name}, {name}",
        run=lambda kernels: jit_attention(attention, kernels=kernels)(*inputs),
        get_expected_kernel=get_expected_kernel,
        expected=run_reference(query, keys, values, sinks),
        tolerance=_FLOAT32_TOLERANCE if dtype == jnp.float32 else _BFLOAT16_ATTENTION_TOLERANCE,
    )


def _build_gradient_function(op: Callable, num_differentiated: int) -> Callable:
    """Returns the jitted gradient of a fixed loss on `op`, for its leading arguments."""

    def compute_loss(*arguments: Any) -> jax.Array:
        output = op(*arguments)
        return (output * (jnp.arange(output.size).reshape(output.shape) % 7 - 3)).sum()

    return jax.jit(jax.grad(compute_loss, range(num_differentiated)))


def _build_model_cases(config: Config, mesh: str | None) -> Iterator[CheckCase]:
    """Compares two layers on the whole mesh with the XLA fallback, which the op cases check."""
    config = config.truncate_layers(min(2, config.num_hidden_layers)).adapt_config_to_checkpoint(())
    config = dataclasses.replace(config, vocab_size=4096)
    has_experts = bool(abstract_model(config, mesh=mesh).model.moe_layers)
    quantize = "mxfp4" if has_experts else None
    model = random_model(config, mesh=mesh, dtype="float32", quantize=quantize, kernels="portable")
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, 150))

    def get_expected_kernel(kernels: Kernels) -> str:
        """Returns the kernel of the MLP's matmuls, which depends only on their layout."""
        shape = (1, config.hidden_size, config.expert_intermediate_size)
        layout: testing.WeightLayout = MXFP4 if has_experts else "unquantized"
        return testing.get_expected_matmul_kernel(kernels, layout, shape)

    def compute_logits(model: LanguageModel, token_ids: np.ndarray) -> np.ndarray:
        replicated = model.context.mesh_layout.get_sharding()
        return np.asarray(jax.device_put(model(token_ids), replicated))[0]

    def generate_tokens(kernels: Kernels) -> list[int]:
        engine = Engine(replace_kernels(model, kernels))
        return engine.generate(prompt, max_tokens=_NUM_GREEDY_TOKENS, ignore_eos=True)[0].tokens

    def check_greedy_tokens(tokens: list[int]) -> np.ndarray:
        """Returns True for each token that has the fallback's maximum logit, within tolerance."""
        token_ids = np.concatenate([prompt, [tokens[:-1]]], axis=1)
        logits = compute_logits(model, token_ids)[-len(tokens) :]
        return logits[np.arange(len(tokens)), tokens] >= logits.max(axis=1) - _LOGITS_TOLERANCE

    yield CheckCase(
        name="two layers, float32, logits",
        run=lambda kernels: compute_logits(replace_kernels(model, kernels), prompt),
        get_expected_kernel=get_expected_kernel,
        expected=compute_logits(model, prompt),
        tolerance=_LOGITS_TOLERANCE,
    )
    yield CheckCase(
        name="two layers, float32, greedy tokens",
        run=generate_tokens,
        get_expected_kernel=get_expected_kernel,
        expected=np.ones(_NUM_GREEDY_TOKENS),
        tolerance=0,
        postprocess=check_greedy_tokens,
    )
