"""The compiled step, and the records of its inputs and outputs."""

import jax
import numpy as np

import moejax
from moejax.generation.step import StepOutputs
from moejax.generation.step_inputs import StepInputs, StepShape
from moejax.layers.kv_cache import CacheGroup
from tests.support.generation import build_abstract_step


def test_step_of_abstract_model_exports():
    model = moejax.abstract_model(moejax.GptOssConfig.tiny(), mesh="data=2,expert=2")
    step, arguments = build_abstract_step(
        model, batch_size=4, query_len=16, num_slots=8, capacity=1024
    )
    logits, token_buffer, *_ = jax.export.export(step, platforms=["tpu"])(*arguments).out_avals
    assert logits.shape == (8, 512)
    assert token_buffer.shape == (2, 4)


def test_step_inputs_are_disjoint_views_that_cover_packed_array():
    table_widths = ((CacheGroup(0, 64), 5), (CacheGroup(8, 64), 2))
    shape = StepShape(
        num_tokens=7, num_rows=3, num_samples=4, buffer_size=4, table_widths=table_widths
    )
    packed = shape.make_packed_padding(dp_size=2)
    inputs = StepInputs.unpack(packed, shape)
    for field in jax.tree.leaves(inputs):
        field += 1
    assert (packed == 1).all()
    assert inputs.block_tables[CacheGroup(8, 64)].shape == (2, 3, 2)


def test_step_outputs_survive_packing():
    outputs = StepOutputs(np.array([0, 7, 9]), is_finite=np.array([True, True, False]))
    unpacked = StepOutputs.unpack(np.asarray(outputs.pack()))
    assert unpacked.is_finite.tolist() == [True, True, False]
    assert unpacked.token_ids[:2].tolist() == [0, 7]
