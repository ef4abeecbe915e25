"""Abstract models on meshes of devices that this machine does not have."""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import moejax
from tests.support.cases import TINY_DIRECTORY

TPU_DEVICE = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
MESH = AbstractMesh((32, 2), ("expert", "tensor"), abstract_device=TPU_DEVICE)


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_abstract_model_is_sharded_and_lowered_on_abstract_mesh(quantize):
    config = moejax.GptOssConfig.tiny(num_hidden_layers=1, num_local_experts=32)
    model = moejax.abstract_model(config, mesh=MESH, quantize=quantize)
    assert dict(model.mesh.shape) == {"expert": 32, "tensor": 2, "data": 1}
    assert model.mesh.abstract_device == TPU_DEVICE
    kernel = jax.tree.leaves(model.model.layers[0].mlp.experts.up_proj.kernel)[0]
    assert kernel.sharding.shard_shape(kernel.shape)[0] == 1

    forward = jax.jit(lambda model, tokens: model(tokens))
    tokens = jax.ShapeDtypeStruct((1, 16), "int32")
    exported = jax.export.export(forward, platforms=["tpu"])(model, tokens)
    assert exported.nr_devices == 64


def test_load_and_random_model_reject_abstract_mesh():
    mesh = AbstractMesh((2,), ("expert",))
    with pytest.raises(moejax.MoejaxError, match="AbstractMesh has no devices"):
        moejax.load(TINY_DIRECTORY / "tensorstore", mesh=mesh)
    with pytest.raises(moejax.MoejaxError, match="AbstractMesh has no devices"):
        moejax.random_model(moejax.GptOssConfig.tiny(), mesh=mesh)
