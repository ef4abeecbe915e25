"""Bad input ends in one clear error that names the cause, never in wrong numbers."""

import os

import jax
import numpy as np
import pytest

import moejax
from moejax.checkpoint.tensor import LazyTensor
from moejax.utils import memory
from tests.support.cases import TINY_DIRECTORY
from tests.support.helpers import ROOT, edit_json, edit_safetensors

UP_KERNEL = "model/model/layers/2/mlp/experts/up_proj/kernel"


def assert_raises_moejax_error(expected_message):
    return pytest.raises(moejax.MoejaxError, match=expected_message)


@pytest.fixture
def forbid_weight_reads(monkeypatch):
    monkeypatch.setattr(LazyTensor, "fill_buffer", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_load_reports_missing_chunk(checkpoint_directory, quantize):
    (checkpoint_directory / UP_KERNEL / "0.0.0").unlink()
    with assert_raises_moejax_error(f"a chunk of {UP_KERNEL} is missing.*0.0.0"):
        moejax.load(checkpoint_directory, quantize=quantize)


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_load_reports_truncated_chunk(checkpoint_directory, kept_bytes):
    chunk = checkpoint_directory / UP_KERNEL / "0.0.0"
    chunk.write_bytes(chunk.read_bytes()[:kept_bytes])
    with assert_raises_moejax_error(f"a chunk of {UP_KERNEL} is truncated"):
        moejax.load(checkpoint_directory)


def test_inaccessible_directory_is_not_treated_as_hub_id(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # a mode would not stop root
    with assert_raises_moejax_error("cannot read private/model: no permission to enter private"):
        moejax.load("private/model")


def test_load_reports_missing_zarray_file(checkpoint_directory, forbid_weight_reads):
    (checkpoint_directory / UP_KERNEL / ".zarray").unlink()
    with assert_raises_moejax_error(f"{UP_KERNEL}/.zarray is missing"):
        moejax.load(checkpoint_directory)


def test_load_rejects_array_that_differs_from_index(checkpoint_directory, forbid_weight_reads):
    edit_json(
        checkpoint_directory / UP_KERNEL / ".zarray", lambda array: array.update(shape=[8, 64, 40])
    )
    with assert_raises_moejax_error(
        rf"{UP_KERNEL} is stored as bfloat16\[8, 64, 40\], but .* bfloat16\[8, 64, 48\]"
    ):
        moejax.load(checkpoint_directory)


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda entries: entries.pop(0), r"1 missing tensor \(model/lm_head/kernel\)"),
        (
            lambda entries: entries.append(entries[0] | {"path": "model/../x"}),
            "outside its directory",
        ),
        (
            lambda entries: entries.append(entries[0] | {"path": "model/x"}),
            r"1 extra tensor \(model/x\)",
        ),
        (
            lambda entries: entries[0].update(shape=[512, 64]),
            r"lm_head/kernel has shape \[512, 64\].*\[64, 512\]",
        ),
        (lambda entries: entries[0].update(dtype="int8"), "lm_head/kernel has dtype int8"),
        (lambda entries: entries[0].pop("shape"), "must list each array's path, shape and dtype"),
    ],
)
def test_load_rejects_invalid_index(
    checkpoint_directory, forbid_weight_reads, edit, expected_message
):
    edit_json(
        checkpoint_directory / "tensorstore_index.json",
        lambda index: edit(index["prefixes"]["model"]),
    )
    with assert_raises_moejax_error(expected_message):
        moejax.load(checkpoint_directory)


SCALES = "model.layers.1.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda tensors: tensors.pop(SCALES), rf"1 missing tensor \({SCALES}\)"),
        (lambda tensors: tensors.update(stray=tensors[SCALES].copy()), r"1 extra tensor \(stray\)"),
        (
            lambda tensors: tensors.update({SCALES: tensors[SCALES][:4]}),
            f"{SCALES} has the wrong shape",
        ),
        (
            lambda tensors: tensors[SCALES].fill(255),
            f"{SCALES} contains scales that are not finite",
        ),
    ],
)
def test_load_rejects_invalid_safetensors_tensors(make_checkpoint, edit, expected_message):
    directory = make_checkpoint("mxfp4")
    edit_safetensors(directory, edit)
    with assert_raises_moejax_error(expected_message):
        moejax.load(directory)


def test_load_reports_truncated_safetensors_file(make_checkpoint):
    file = make_checkpoint("square") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with assert_raises_moejax_error("model.safetensors is truncated"):
        moejax.load(file.parent)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (
            b'"shape":[96,64]',
            b'"shape":[95,64]',
            r"data_offsets=\[0, 12288\], expected \[0, 12160\]",
        ),
        (b'"data_offsets"', b'"data_offsetz"', "invalid safetensors header in .*: 'data_offsets'"),
        (b'{"__metadata__"', b'["__metadata__"', "invalid safetensors header"),
        (b"\0\0{", b"\0\1{", "its length is .*, expected 1 to"),
        (b'"BF16"', b'"BF17"', "has the unknown dtype BF17"),
    ],
)
def test_load_rejects_invalid_safetensors_header(
    make_checkpoint, forbid_weight_reads, old, new, expected_message
):
    file = make_checkpoint("square") / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with assert_raises_moejax_error(expected_message):
        moejax.load(file.parent)


def test_load_rejects_pickled_weights(make_checkpoint):
    directory = make_checkpoint("square")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with assert_raises_moejax_error("pickled weights.*never loaded"):
        moejax.load(directory)


def test_load_reports_missing_directory_or_config(checkpoint_directory):
    with assert_raises_moejax_error("nowhere does not exist"):
        moejax.load(checkpoint_directory / "nowhere")
    (checkpoint_directory / "config.json").write_text("{")
    with assert_raises_moejax_error("config.json is not valid JSON"):
        moejax.load(checkpoint_directory)
    (checkpoint_directory / "config.json").unlink()
    with assert_raises_moejax_error("config.json is missing"):
        moejax.load(checkpoint_directory)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "llama"}, "unknown model family.*'llama'.*gpt_oss, granitemoe"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "unknown RoPE type 'longrope'"),
        ({"rope_scaling": {"type": "yarn"}}, "YaRN settings are missing the required key factor"),
        ({"rope_scaling": {"factor": 32}}, "RoPE settings.*no rope_type"),
        ({"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "mscale_all_dim is not"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"num_experts_per_tok": None}, "missing the required keys num_experts_per_tok"),
        ({"num_experts_per_tok": 9}, "must not exceed num_local_experts"),
        ({"hidden_size": "64"}, "hidden_size must be an integer >= 1"),
        ({"sliding_window": 0}, "sliding_window must be an integer >= 1"),
        ({"layer_types": ["chunked_attention"] * 4}, "unknown layer type 'chunked_attention'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 4096"),
    ],
)
def test_load_rejects_invalid_config(
    checkpoint_directory, forbid_weight_reads, changes, expected_message
):
    edit_json(checkpoint_directory / "config.json", lambda config: config.update(changes))
    with assert_raises_moejax_error(expected_message):
        moejax.load(checkpoint_directory)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"mesh": "expert=8,tensor=4"}, "needs 32 devices, and JAX has 16"),
        ({"mesh": "expert=3"}, "expert=3 does not divide the model's 8 .*data=3,expert=1"),
        ({"mesh": "tensor=16"}, r"tensor=16 does not divide the model's 8 \(heads\)"),
        ({"mesh": "model=2"}, "unknown mesh axis 'model'"),
        ({"mesh": "expert=0"}, "cannot parse mesh='expert=0'"),
        ({"mesh": "expert=2,expert=2"}, "each axis once"),
        ({"dtype": "float16"}, "float16 overflows"),
        ({"dtype": "int8"}, "unknown dtype 'int8'"),
        ({"quantize": "int4"}, "unknown quantize 'int4'"),
        ({"kernels": "triton"}, "unknown kernels 'triton'"),
        ({"kernels": "gpu"}, "kernels='gpu' cannot run on this mesh's device, cpu"),
    ],
)
def test_load_rejects_invalid_options(forbid_weight_reads, options, expected_message):
    with assert_raises_moejax_error(expected_message):
        moejax.load(TINY_DIRECTORY / "tensorstore", **options)


@pytest.mark.parametrize(
    ("free_bytes", "expected_message"),
    [
        (24e9, r"need 41.8 GB of memory, and 24.0 GB is free.*--quantize mxfp4 \(13.8 GB\)"),
        (8e9, "even in bfloat16 with --quantize mxfp4 it needs 13.8 GB"),
    ],
)
def test_load_rejects_model_larger_than_host_memory(
    monkeypatch, forbid_weight_reads, free_bytes, expected_message
):
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: free_bytes)
    with assert_raises_moejax_error(expected_message):
        moejax.load(ROOT / "checkpoints/gpt-oss-20b")


def test_load_rejects_model_larger_than_device_memory(monkeypatch, forbid_weight_reads):
    monkeypatch.setattr(memory, "is_on_host", lambda _: False)
    monkeypatch.setattr(memory, "get_min_free_bytes", lambda _: 4e9)
    with assert_raises_moejax_error(
        "need 20.9 GB on each device, and 4.0 GB is free.*at least 4 such devices"
    ):
        moejax.load(ROOT / "checkpoints/gpt-oss-20b", mesh="expert=2")


@pytest.mark.parametrize(
    ("tokens", "expected_message"),
    [
        ([1, 512], r"token id 512 is out of range \(0 to 511\)"),
        ([1, -1], "token id -1 is out of range"),
        ([1, 2**32 + 1], "token id 4294967297 is out of range"),
        ([1.5], "integer token ids"),
        ([], "the prompt is empty"),
        ([1] * 131073, "131073 tokens, which exceeds the model's context length of 131072"),
    ],
)
def test_model_and_engine_reject_invalid_tokens(tiny_model, tokens, expected_message):
    with assert_raises_moejax_error(expected_message):
        tiny_model([tokens])
    with assert_raises_moejax_error(expected_message):
        moejax.Engine(tiny_model).generate([[1], tokens])


@pytest.mark.parametrize("prompts", [{"role": "user", "content": "Hi"}, b"Hi", np.array(5), None])
def test_generate_rejects_invalid_prompt_type(tiny_model, prompts):
    with assert_raises_moejax_error("expected a prompt or a list of prompts"):
        moejax.Engine(tiny_model).generate(prompts)


def test_linear_rejects_wrong_input_size(tiny_model):
    with assert_raises_moejax_error(
        r"cannot multiply x of shape \[2, 100\] by weights of shape \[1, 64, 8\]"
    ):
        tiny_model.model.layers[0].mlp.router(np.ones((2, 100), "f4"))


def test_traced_tokens_out_of_range_give_nan(tiny_model):
    logits = jax.jit(lambda tokens: tiny_model(tokens))(np.array([[1, 2], [1, 512], [-1, 2]]))
    assert np.isnan(logits[:, -1]).all(axis=-1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"seed": [1, 2]}, "seed has 2 entries for 1 prompts"),
        ({"seed": np.array(0)}, "seed must be an integer"),
        ({"stop": [""]}, "only non-empty strings"),
        ({"stop": "."}, "text needs a tokenizer"),
        ({"max_new_tokens": 3}, "unknown setting 'max_new_tokens'"),
    ],
)
def test_generate_rejects_invalid_settings(tiny_model, settings, expected_message):
    with assert_raises_moejax_error(expected_message):
        moejax.Engine(tiny_model).generate([[1]], **settings)


@pytest.mark.parametrize("name", ["q_proj.weight", "router.bias", "experts.down_proj"])
def test_non_finite_weights_raise_errors(make_checkpoint, name):
    def insert_nan(tensors):
        array = next(array for key, array in tensors.items() if key.endswith(name))
        array[..., -1] = np.nan

    directory = make_checkpoint("square")
    edit_safetensors(directory, insert_nan)
    model = moejax.load(directory, mesh="data=1")
    with assert_raises_moejax_error("logits are not finite"):
        model([[1, 2, 3]])
    with assert_raises_moejax_error("logits are not finite"):
        moejax.Engine(model).generate([[1, 2, 3]], temperature=1)
    if "experts" in name:
        with assert_raises_moejax_error("down_proj contains values that are not finite"):
            moejax.load(directory, quantize="mxfp4")


def test_generate_rejects_cache_larger_than_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: 1000)
    with assert_raises_moejax_error("does not fit in the KV cache, for which free memory"):
        moejax.Engine(tiny_model).generate([[1, 2, 3], [4]])
