"""Files that each format's own library writes load with the same values."""

import dataclasses
import json
import shutil

import gguf
import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tokenizers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.loading.abstract import get_quantized_weights
from moejax.loading.tokenizer import load_tokenizer
from moejax.quant.tensor import QuantizedTensor
from moejax.tools.convert import dequantize_weight
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY, make_prompts
from tests.support.helpers import (
    HARMONY_TOKENS,
    assert_trees_equal,
    edit_json,
    get_float32_weights,
)
from tests.support.writers import GGMLType, finish_gguf, write_gguf, write_original_checkpoint

MESHES = ["data=1", "expert=2,tensor=4"]
REPACKED_TYPES = [GGMLType.MXFP4, GGMLType.Q4_0, GGMLType.Q8_0, GGMLType.Q6_K]


def read_dequantized_weights(weight):
    return dequantize_weight(weight, np.float32).read()


def read_tensors(source):
    return {name: tensor.read() for name, tensor in CheckpointReader(source).tensors.items()}


def assert_same_weights(model, expected_model):
    assert_trees_equal(get_float32_weights(model), get_float32_weights(expected_model))


def save_orbax_without_ocdbt(directory, tree):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(directory, tree)
    return directory


@pytest.fixture
def mxfp4_directory(make_checkpoint):
    return make_checkpoint("mxfp4")


@pytest.fixture(scope="module")
def sharded_model():
    return moejax.load(TINY_DIRECTORY / "hf", mesh="expert=4,tensor=2")


@pytest.mark.parametrize("layout", ["original", "gguf", "sharded gguf"])
def test_gpt_oss_loads_identically_from_each_published_layout(
    mxfp4_directory, tmp_path, transformers_golden, layout
):
    if layout == "original":
        source = write_original_checkpoint(mxfp4_directory, tmp_path / "original")
    elif layout == "gguf":
        write_gguf(mxfp4_directory, tmp_path / "m.gguf")
        source = tmp_path
    else:
        write_gguf(mxfp4_directory, tmp_path / "m.gguf", split_max_tensors=9)
        source = sorted(tmp_path.glob("*.gguf"))[2]
    expected = moejax.load(mxfp4_directory, mesh="data=1")
    for mesh in MESHES:
        model = moejax.load(source, mesh=mesh, dtype="float32")
        assert model.config == expected.config
        assert len(get_quantized_weights(model)) == 6
        assert_same_weights(model, expected)
    np.testing.assert_allclose(
        model(make_prompts("mxfp4")), transformers_golden["mxfp4/logits"], atol=1e-3
    )


@pytest.mark.parametrize("ggml_type", [GGMLType.Q8_0, GGMLType.Q4_0, GGMLType.Q5_1])
def test_gguf_loads_quantized_dense_layers(mxfp4_directory, tmp_path, ggml_type):
    file = write_gguf(mxfp4_directory, tmp_path / "m.gguf", dense_type=ggml_type)
    expected = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(file).tensors
    }
    for mesh in MESHES:
        model = moejax.load(file, mesh=mesh)
        weights = get_float32_weights(model)
        assert len(get_quantized_weights(model)) == (16 if ggml_type in REPACKED_TYPES else 6)
        assert_trees_equal(weights["model/embed_tokens/embedding"], expected["token_embd.weight"])
        assert_trees_equal(weights["lm_head/kernel"], expected["output.weight"].T)
        assert_trees_equal(
            weights["model/layers/1/self_attn/o_proj/kernel"],
            expected["blk.1.attn_output.weight"].T,
        )


@given(
    ggml_type=st.sampled_from([*REPACKED_TYPES, GGMLType.Q4_K, GGMLType.IQ4_NL]),
    leading_shape=st.sampled_from([(1,), (5,), (2, 3)]),
    seed=st.integers(0, 99),
)
def test_gguf_blocks_match_gguf_package(tmp_path_factory, ggml_type, leading_shape, seed):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    shape = (*leading_shape, 512 // block_size, block_bytes)
    blocks = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    if ggml_type == GGMLType.MXFP4:
        blocks[..., 0] = blocks[..., 0] % 100 + 80
    else:  # clear an exponent bit in the upper byte of each float16 scale, to keep it finite
        blocks[..., {GGMLType.Q6_K: [209], GGMLType.Q4_K: [1, 3]}.get(ggml_type, [1])] &= 0xBF
    rows = blocks.reshape(*leading_shape, -1)
    file = tmp_path_factory.mktemp("gguf") / "one.gguf"
    writer = gguf.GGUFWriter(file, "unknown")
    writer.add_tensor("w", rows, raw_dtype=ggml_type)
    finish_gguf(writer)
    weight = CheckpointReader(file).weights["w"]
    assert isinstance(weight, QuantizedTensor) == (ggml_type in REPACKED_TYPES)
    assert_trees_equal(read_dequantized_weights(weight), gguf.dequantize(rows, ggml_type))


@pytest.mark.parametrize(
    ("pre_tokenizer", "model_name", "splits_digits"),
    [("gpt-2", "M", False), ("refact", "M", True), ("refact", "Granite 3.1 1b Instruct", False)],
)
def test_gguf_tokenizer_matches_original(
    mxfp4_directory, tmp_path, pre_tokenizer, model_name, splits_digits
):
    text = "In 2024, it's 12345 naïve 三 words.\n\n  The end's near: 20 24"
    expected = tokenizers.ByteLevelBPETokenizer()
    expected.train_from_iterator(
        [text] * 3, 290, special_tokens=HARMONY_TOKENS, show_progress=False
    )
    if splits_digits:
        steps = [tokenizers.pre_tokenizers.Digits(True), expected.pre_tokenizer]
        expected.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    bpe = json.loads(expected.to_str())["model"]

    def add_tokenizer(writer):
        tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_name(model_name)
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in HARMONY_TOKENS else 1 for token in tokens])
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])

    file = write_gguf(mxfp4_directory, tmp_path / "m.gguf", add_tokenizer=add_tokenizer)
    tokenizer = load_tokenizer(file)
    assert tokenizer.encode("<|start|>" + text) == expected.encode("<|start|>" + text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.chat_format


def test_gguf_deinterleaves_granite_rope_outputs(make_checkpoint, tmp_path):
    expected = moejax.load(make_checkpoint("granite"), mesh="data=1")
    config = expected.config
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "granitemoe")
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, 2)
    for path, array in get_float32_weights(expected).items():
        name = path.replace("/", ".").rpartition(".")[0].replace("mlp.router", "mlp.gate")
        if path.endswith("kernel") and array.ndim > 1:
            array = array.mT
        if "q_proj" in path or "k_proj" in path:
            array = array.reshape(-1, 2, config.head_dim // 2, 64).swapaxes(1, 2).reshape(-1, 64)
        raw_bytes = np.ascontiguousarray(array).astype(ml_dtypes.bfloat16).view(np.uint8)
        writer.add_tensor(f"{name_map.get_name(name)}.weight", raw_bytes, raw_dtype=GGMLType.BF16)
    finish_gguf(writer)
    assert_same_weights(moejax.load(tmp_path, config=config, mesh="tensor=2"), expected)


@pytest.mark.parametrize("library", ["mlx", "compressed-tensors"])
def test_quantized_safetensors_match_their_library(library):
    directory = DATA_DIRECTORY / "packed" / library
    weights = CheckpointReader(directory).weights
    expected = np.load(directory / "expected.npz")
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        if library == "mlx":
            tolerances = {"rtol": 0, "atol": 0}
        elif "nvfp4" in name:  # compressed-tensors dequantizes it only to bfloat16
            tolerances = {"rtol": 2**-7}
        else:
            tolerances = {"rtol": 0, "atol": 3e-8}
        actual = read_dequantized_weights(weight)
        np.testing.assert_allclose(actual, expected[name], err_msg=name, **tolerances)


def test_mlx_module_entry_true_selects_global_scheme(tmp_path):
    """Some versions of mlx-lm store the result of their predicate for each module."""
    directory = shutil.copytree(DATA_DIRECTORY / "packed/mlx", tmp_path / "mlx")
    name, expected = min(CheckpointReader(directory).weights.items())
    module_name = name.removesuffix(".weight")

    def make_scheme_global(config):
        options = config["quantization"]
        options |= options.get(module_name, {}) | {module_name: True}

    edit_json(directory / "config.json", make_scheme_global)
    assert CheckpointReader(directory).weights[name].scheme == expected.scheme


def test_checkpoint_reads_float8_and_scalar_tensors(tmp_path):
    variants = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    arrays = {variant: np.array([0.5, 2], f"float8_{variant}") for variant in variants}
    safetensors.numpy.save_file(arrays, tmp_path / "w.safetensors")
    assert_trees_equal(read_tensors(tmp_path / "w.safetensors"), arrays)
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "unknown")
    writer.add_tensor("scalar", np.array(3, "f4"))
    finish_gguf(writer)
    assert read_tensors(tmp_path / "w.gguf") == {"scalar": 3}


def test_orbax_strips_value_key_only_from_single_leaf_subtree(tmp_path):
    tree = {"attention": {"key": np.ones(1), "value": np.ones(2)}, "norm": {"value": np.ones(3)}}
    ocp.v1.save(tmp_path / "v1", tree)
    for directory in (tmp_path / "v1", save_orbax_without_ocdbt(tmp_path / "v0", tree)):
        shapes = {name: array.shape for name, array in read_tensors(directory).items()}
        assert shapes == {"attention/key": (1,), "attention/value": (2,), "norm": (3,)}


def test_orbax_reads_missing_chunk_as_zeros_only_in_old_saves(tmp_path):
    directory = save_orbax_without_ocdbt(tmp_path / "old", {"bias": np.zeros(3), "step": 1})
    metadata_file = directory / "_METADATA"
    (directory / "bias/0").unlink()
    with pytest.raises(moejax.MoejaxError, match="a chunk of bias is missing"):
        read_tensors(directory)
    edit_json(metadata_file, lambda tree: tree.pop("store_array_data_equal_to_fill_value"))
    expected = {"bias": ocp.PyTreeCheckpointer().restore(directory)["bias"]}

    def move_step_to_msgpack(tree):
        tree["tree_metadata"]["('step',)"]["value_metadata"]["skip_deserialize"] = True

    edit_json(metadata_file, move_step_to_msgpack)
    shutil.rmtree(directory / "step")
    assert_trees_equal(read_tensors(directory), expected)


def test_orbax_index_needs_neither_saved_device_nor_chunks(tmp_path):
    directory = save_orbax_without_ocdbt(tmp_path / "gpu", {"w": jax.numpy.ones((2, 3))})
    gpu_sharding = json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": "cuda:0"})
    edit_json(
        directory / "_sharding",
        lambda shardings: shardings.update(dict.fromkeys(shardings, gpu_sharding)),
    )
    (directory / "w/0.0").unlink()
    assert CheckpointReader(directory).tensors["w"].shape == (2, 3)


@pytest.mark.parametrize(("use_ocdbt", "use_zarr3"), [(True, False), (True, True), (False, False)])
def test_orbax_tree_loads_with_explicit_config(sharded_model, tmp_path, use_ocdbt, use_zarr3):
    directory = tmp_path / "tree"
    state = nnx.state(sharded_model)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    ocp.Checkpointer(handler).save(directory, nnx.to_pure_dict(state) if use_zarr3 else state)
    with pytest.raises(moejax.MoejaxError, match="config.json is missing.*--config"):
        moejax.load(directory)
    config_file = TINY_DIRECTORY / "hf/config.json"
    hf_config = json.loads(config_file.read_text())
    other_checkpoint = str(TINY_DIRECTORY / "tensorstore")
    for config in (sharded_model.config, hf_config, config_file, other_checkpoint):
        assert_same_weights(moejax.load(directory, mesh="tensor=2", config=config), sharded_model)


@pytest.mark.parametrize("is_composite", [False, True])
def test_orbax_manager_loads_latest_or_named_step(sharded_model, tmp_path, is_composite):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            state = jax.tree.map(lambda x, step=step: x * (step - 8), nnx.state(sharded_model))
            items = {"params": state, "opt_state": {"mu": state, "count": np.int32(3)}}
            if is_composite:
                item_args = {name: ocp.args.StandardSave(item) for name, item in items.items()}
                args = ocp.args.Composite(**item_args, notes=ocp.args.JsonSave({}))
            else:
                args = ocp.args.StandardSave(items)
            manager.save(step, args=args)
    shutil.copy(TINY_DIRECTORY / "hf/config.json", tmp_path)
    shutil.copytree(tmp_path / "9", tmp_path / "11.orbax-checkpoint-tmp-1")
    uncommitted_step = shutil.copytree(tmp_path / "9", tmp_path / "12")
    edit_json(
        uncommitted_step / "_CHECKPOINT_METADATA",
        lambda metadata: metadata.update(commit_timestamp_nsecs=None),
    )

    doubled_weights = jax.tree.map(lambda x: 2 * x, get_float32_weights(sharded_model))
    assert_trees_equal(get_float32_weights(moejax.load(tmp_path)), doubled_weights)
    for name in ("9", "9/params" if is_composite else "9/default"):
        assert_same_weights(moejax.load(tmp_path / name), sharded_model)
    with pytest.raises(moejax.MoejaxError, match="did not finish"):
        moejax.load(uncommitted_step)


def test_tensorstore_loads_easydel_run_with_optimizer_state(tmp_path):
    def add_optimizer_state(index):
        entries = index["prefixes"]["model"]
        index["prefixes"]["tx"] = [
            entry | {"path": f"tx/0/mu/{entry['path']}"} for entry in entries
        ]

    for step in (900, 1000):
        directory = shutil.copytree(TINY_DIRECTORY / "tensorstore", tmp_path / f"run-{step}")
        edit_json(directory / "tensorstore_index.json", add_optimizer_state)
        edit_json(
            directory / "config.json", lambda config, step=step: config.update(swiglu_limit=step)
        )
    (tmp_path / "run-1100/model").mkdir(parents=True)  # killed before it wrote its index
    expected = moejax.load(TINY_DIRECTORY / "tensorstore")
    for source, step in ((tmp_path, 1000), (tmp_path / "run-900", 900)):
        model = moejax.load(source)
        assert model.config == dataclasses.replace(expected.config, swiglu_limit=step)
        assert_same_weights(model, expected)
