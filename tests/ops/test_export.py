"""The full-size models lower for absent accelerators, without moving or dequantizing experts."""

import itertools
import math
import re

import jax
import pytest
from flax import nnx
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

import moejax
from moejax.loading.model_checkpoint import read_config
from moejax.parallel.sharding import get_default_mesh_shape
from tests.support.generation import build_abstract_step
from tests.support.helpers import ROOT, mark_sweep_cases

DEVICES = {
    "tpu": AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu"),
    "cuda": AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=None, platform="gpu"),
}
MOSAIC_GPU_CALL = "mosaic_gpu_v2"
STEP_SHAPES = {"prefill": (1, 512), "decode": (1, 1), "batch": (32, 1)}  # batch_size, query_len

all_backends = pytest.mark.parametrize(
    ("platform", "kernels"), [("tpu", "auto"), ("tpu", "tpu"), ("cuda", "auto"), ("cuda", "gpu")]
)


def build_full_size_model(name, platform, mesh_shape, **options):
    """Builds an abstract model. `mesh_shape` is a dict of axis sizes, or a device count."""
    config = read_config(ROOT / "checkpoints" / name)
    if isinstance(mesh_shape, int):
        mesh_shape = get_default_mesh_shape(mesh_shape, config.axis_sizes)
    axis_sizes = tuple(mesh_shape.values())
    mesh = AbstractMesh(axis_sizes, tuple(mesh_shape), abstract_device=DEVICES[platform])
    return moejax.abstract_model(config, mesh=mesh, **options)


def export_function(function, platform, model, *arguments):
    """Returns the StableHLO text of `function`, lowered for `platform` on the model's mesh."""
    # Mosaic GPU is not stable across releases, which matters only to a serialized export.
    disabled_checks = [jax.export.DisabledSafetyCheck.custom_call(MOSAIC_GPU_CALL)]
    export = jax.export.export(function, platforms=[platform], disabled_checks=disabled_checks)
    with jax.sharding.use_abstract_mesh(model.mesh):
        exported = export(*arguments)
    assert exported.nr_devices == model.mesh.size
    return exported.mlir_module()


def export_step(model, platform, step_name):
    batch_size, query_len = STEP_SHAPES[step_name]
    batch_size = max(batch_size, model.mesh.shape["data"])
    step, arguments = build_abstract_step(
        model, batch_size=batch_size, query_len=query_len, num_slots=32, capacity=4096
    )
    return export_function(step, platform, model, *arguments)


def walk_operations(operation):
    yield operation
    for region in operation.regions:
        for block in region:
            for child in block:
                yield from walk_operations(child.operation)


def get_tensor_shapes(values, *element_types):
    """Returns the shapes of the tensors in `values`, optionally only those of `element_types`."""
    return [
        tuple(value.type.shape)
        for value in values
        if isinstance(value.type, ir.RankedTensorType)
        and (not element_types or str(value.type.element_type) in element_types)
    ]


def find_violations(module_text, model):
    """Returns the ways in which a module moves expert weights or dequantizes inactive experts."""
    config = model.config
    expert_arrays = jax.tree.leaves(model.model.layers[0].mlp.experts)
    shard_shapes = {}  # By the global shape of each stack of experts.
    for array in expert_arrays:
        if array.ndim == 3:
            shard_shapes.setdefault(array.shape, set()).add(array.sharding.shard_shape(array.shape))
    is_quantized = any(array.dtype == "uint32" for array in expert_arrays)
    active_weights = config.num_experts_per_tok * config.hidden_size * config.intermediate_size
    head_sharding = model.lm_head.kernel.get_value().sharding
    _, local_vocab_size = head_sharding.shard_shape((1, config.vocab_size))
    non_expert_last_axes = {
        local_vocab_size,
        config.vocab_size,
        config.head_dim,
        2 * config.head_dim,
    }

    violations = set()
    with mlir.make_ir_context():
        module = ir.Module.parse(module_text)
        for operation in walk_operations(module.operation):
            operand_shapes = get_tensor_shapes(operation.operands)
            takes_expert_stack = bool(shard_shapes.keys() & operand_shapes)
            if operation.name == "sdy.manual_computation":
                local_shapes = get_tensor_shapes(operation.regions[0].blocks[0].arguments)
                for global_shape, local_shape in zip(operand_shapes, local_shapes, strict=True):
                    if local_shape not in shard_shapes.get(global_shape, [local_shape]):
                        violations.add("resharded")
            elif operation.name == "stablehlo.all_gather":
                violations.add("gathered")
            elif model.mesh.size > 1 and operation.name != "func.call" and takes_expert_stack:
                violations.add("automatically partitioned")
            if is_quantized:
                for shape in get_tensor_shapes(operation.results, "f32", "bf16"):
                    if math.prod(shape) > active_weights and shape[-1] not in non_expert_last_axes:
                        violations.add("dequantized")
    return violations


@pytest.mark.slow
@all_backends
@pytest.mark.parametrize(
    ("name", "device_count"),
    mark_sweep_cases(
        itertools.product(["gpt-oss-20b", "gpt-oss-120b"], [1, 4, 8, 16]),
        slow=[("gpt-oss-20b", 1), ("gpt-oss-120b", 16)],
    ),
)
def test_quantized_steps_lower_with_expected_kernels(name, device_count, platform, kernels):
    model = build_full_size_model(name, platform, device_count, quantize="mxfp4", kernels=kernels)
    for step_name in ("prefill", "decode"):
        module_text = export_step(model, platform, step_name)
        assert not find_violations(module_text, model)
        assert "moejax_cpu" not in module_text
        if platform == "cuda":  # An abstract mesh does not identify Hopper, so "auto" is XLA.
            assert (MOSAIC_GPU_CALL in module_text) == (kernels == "gpu")
        else:
            assert ("mxfp4_matmul" in module_text) == (kernels == "tpu")
            assert ("cache_attention" in module_text) == (kernels == "tpu")


@pytest.mark.slow
@all_backends
@pytest.mark.parametrize(
    ("quantize", "dtype"), [(None, "bfloat16"), (None, "float32"), ("mxfp4", "float32")]
)
def test_other_dtypes_lower_on_three_mesh_axes(platform, kernels, quantize, dtype):
    mesh_shape = {"data": 2, "expert": 2, "tensor": 4}
    options = {"quantize": quantize, "dtype": dtype, "kernels": kernels}
    model = build_full_size_model("gpt-oss-20b", platform, mesh_shape, **options)
    for step_name in ("batch", "prefill"):
        module_text = export_step(model, platform, step_name)
        assert not find_violations(module_text, model)
        assert ("ragged_dot" in module_text) == (platform == "tpu" and not quantize)


@pytest.mark.slow
@all_backends
def test_training_step_uses_splash_gradient_on_tpu(platform, kernels):
    model = build_full_size_model("gpt-oss-20b", platform, 8, kernels=kernels)
    tokens = jax.ShapeDtypeStruct((2, 1024), "int32")
    compute_gradient = jax.jit(jax.grad(lambda model, tokens: model(tokens).mean()))
    module_text = export_function(compute_gradient, platform, model, model, tokens)
    assert ("splash_mha_dkv" in module_text) == (platform == "tpu")


@pytest.mark.slow
@all_backends
def test_lora_gradient_on_packed_sequences_dequantizes_no_expert_stack(platform, kernels):
    config = read_config(ROOT / "checkpoints/gpt-oss-20b").truncate_layers(2)
    mesh = AbstractMesh((2, 4), ("data", "expert"), abstract_device=DEVICES[platform])
    model = moejax.abstract_model(config, mesh=mesh, quantize="mxfp4", kernels=kernels)
    moejax.add_lora(model, "attention,router,experts")

    def sum_logprobs(model, tokens):
        return moejax.token_logprobs(model, tokens, segments=tokens, remat=True).sum()

    def compute_gradient(model, tokens):
        return nnx.grad(sum_logprobs, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, tokens)

    tokens = jax.ShapeDtypeStruct((2, 128), "int32")
    module_text = export_function(jax.jit(compute_gradient), platform, model, model, tokens)
    assert not find_violations(module_text, model) & {"dequantized", "gathered"}
    assert ("splash_mha_dkv" in module_text) == (platform == "tpu")


@pytest.mark.parametrize("kernels", ["auto", "gpu"])
def test_gpu_decode_step_has_no_loop_or_branch(kernels):
    """The host would synchronize on their conditions."""
    model = build_full_size_model("gpt-oss-20b", "cuda", 1, quantize="mxfp4", kernels=kernels)
    assert not re.search(r"stablehlo\.(while|case|if)\b", export_step(model, "cuda", "decode"))


def test_find_violations_detects_each_violation():
    model = build_full_size_model("gpt-oss-20b", "tpu", 4, quantize="mxfp4")
    kernel = model.model.layers[0].mlp.experts.up_proj.kernel.get_value()
    replicated = jax.P()
    sharded = jax.P("expert")

    def check_function(function, in_spec=None):
        if in_spec is not None:
            function = model.context.mesh_layout.shard_map(function, in_spec, replicated)
        return find_violations(export_function(jax.jit(function), "tpu", model, kernel), model)

    def sum_codes(weight):
        return weight.codes.sum()

    def gather_codes(weight):
        return jax.lax.all_gather(weight.codes, "expert")

    assert check_function(sum_codes, sharded) == set()
    assert check_function(sum_codes) == {"automatically partitioned"}
    assert check_function(gather_codes, sharded) == {"gathered"}
    assert "resharded" in check_function(sum_codes, replicated)
    assert check_function(lambda weight: weight.dequantize().sum(), sharded) == {"dequantized"}
