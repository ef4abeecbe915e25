"""An adapter is accepted on every conversion of its base model, and rejected on other models."""

import json
import shutil

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import moejax
from moejax.checkpoint.tensor import LazyTensor
from moejax.loading import restore
from moejax.loading.adapter import read_adapter
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.lora import samples
from moejax.utils.pytree import get_variables
from tests.support.cases import FULL_QUANTIZATION_PLAN, write_case
from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.helpers import edit_json, edit_safetensors
from tests.support.writers import write_gguf

EXPERTS_TENSOR = "model.layers.1.mlp.experts.down_proj"


def save_new_adapter(model, directory):
    moejax.add_lora(model, "q_proj")
    moejax.save_adapter(model, directory)
    return directory


def write_perturbed_checkpoint(source, directory, name):
    """Moves each value of one tensor to the adjacent bfloat16 number, the smallest fine-tune."""

    def update_tensor(tensors):
        tensors[name] = (tensors[name].view(np.uint16) + 1).view(ml_dtypes.bfloat16)

    shutil.copytree(source, directory)
    edit_safetensors(directory, update_tensor)
    return directory


def assert_adapter_accepted(source, adapter, **options):
    model = moejax.load(source, adapter=adapter, **{"mesh": "data=1"} | options)
    assert model.model.layers[0].self_attn.q_proj.lora


def assert_adapter_rejected(source, adapter, difference="different tensor", **options):
    with pytest.raises(moejax.MoejaxError, match=f"has other weights: .*{difference}"):
        moejax.load(source, adapter=adapter, **{"mesh": "data=1"} | options)


@pytest.fixture(scope="module")
def base(make_checkpoint):
    return make_checkpoint("square")


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    model = moejax.load(base, mesh="expert=2,tensor=8")
    return save_new_adapter(model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def fine_tune(base, tmp_path_factory):
    return write_perturbed_checkpoint(
        base, tmp_path_factory.mktemp("fine-tune") / "model", EXPERTS_TENSOR
    )


@pytest.mark.parametrize(
    "name",
    [
        EXPERTS_TENSOR,
        "model.layers.1.self_attn.v_proj.weight",
        "model.layers.0.mlp.router.weight",
        "model.layers.1.self_attn.sinks",
        "model.embed_tokens.weight",
        "lm_head.weight",
    ],
)
def test_update_of_one_tensor_is_rejected_before_loading(
    base, adapter, tmp_path, monkeypatch, name
):
    monkeypatch.delattr(restore, "restore_params")
    assert_adapter_rejected(
        write_perturbed_checkpoint(base, tmp_path / "model", name), adapter, "1 different tensor"
    )


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"layers": 1}, {"quantize": FULL_QUANTIZATION_PLAN, "mesh": "tensor=2"}],
)
def test_load_options_keep_the_base(base, adapter, tmp_path, options):
    assert_adapter_accepted(base, adapter, **options)
    assert_adapter_accepted(base, save_new_adapter(moejax.load(base, **options), tmp_path))


@pytest.mark.parametrize("trained_dtype", ["float32", "bfloat16"])
def test_float32_base_is_accepted_in_any_dtype(base, tmp_path, trained_dtype):
    def write_copy(dtype):
        def perturb_and_cast_weights(tensors):
            for name, array in tensors.items():
                tensors[name] = (array.astype(np.float32) * np.float32(1.2345)).astype(dtype)

        directory = shutil.copytree(base, tmp_path / np.dtype(dtype).name)
        edit_safetensors(directory, perturb_and_cast_weights)
        return directory

    copies = [write_copy(dtype) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)]
    adapter = save_new_adapter(moejax.load(copies[0], dtype=trained_dtype), tmp_path / "adapter")
    for copy in copies:
        assert_adapter_accepted(copy, adapter)


@pytest.mark.slow
def test_quantized_copies_are_distinguished_by_their_sources(
    base, fine_tune, adapter, run_cli, tmp_path
):
    def iter_conversions(source, name):
        steps = [
            ["--quantize", FULL_QUANTIZATION_PLAN, "--format", "safetensors"],
            ["--expand", "--dtype", "bfloat16", "--format", "safetensors"],
            ["--quantize", "experts=W8/g32", "--format", "orbax"],
        ]
        for index, options in enumerate(steps):
            run_cli("convert", source, tmp_path / f"{name}-{index}", *options)
            source = tmp_path / f"{name}-{index}"
            yield source

    for copy in iter_conversions(base, "base"):
        assert_adapter_accepted(copy, adapter)
    for copy in iter_conversions(fine_tune, "fine-tune"):
        assert_adapter_rejected(copy, adapter, "1 different tensor")
    # A recorded source no longer applies once the weight has changed.
    edited = write_perturbed_checkpoint(tmp_path / "base-1", tmp_path / "edited", EXPERTS_TENSOR)
    (edited / "moejax_checksums.json").unlink()
    assert_adapter_rejected(edited, adapter, "1 different tensor")


def test_adapter_of_a_quantized_model_belongs_to_its_source(base, fine_tune, tmp_path):
    model = moejax.load(base, quantize=FULL_QUANTIZATION_PLAN, mesh="expert=2,tensor=2")
    moejax.save(model, tmp_path / "saved", format="safetensors")
    adapter = save_new_adapter(moejax.load(tmp_path / "saved"), tmp_path / "adapter")
    assert_adapter_accepted(base, adapter)
    assert_adapter_rejected(fine_tune, adapter, "1 different tensor")


def test_quantized_base_without_sources_is_compared_within_its_error(
    base, adapter, run_cli, tmp_path
):
    def replace_experts(tensors):
        tensors[EXPERTS_TENSOR] = tensors[EXPERTS_TENSOR][:, ::-1].copy()

    other = shutil.copytree(base, tmp_path / "other")
    edit_safetensors(other, replace_experts)
    for source, name in (base, "same"), (other, "different"):
        run_cli(
            "convert",
            source,
            tmp_path / name,
            "--quantize",
            FULL_QUANTIZATION_PLAN,
            "--format",
            "safetensors",
        )
        edit_json(tmp_path / name / "moejax.json", lambda metadata: metadata.pop("sources"))
    assert_adapter_accepted(tmp_path / "same", adapter)
    assert_adapter_rejected(tmp_path / "different", adapter, "1 different tensor")


@pytest.mark.slow
@pytest.mark.parametrize("ggml_type", ["Q4_0", "Q4_1"])  # kept quantized, and dequantized
def test_gguf_quantization_keeps_the_base(make_checkpoint, run_cli, tmp_path, ggml_type):
    base = make_checkpoint("mxfp4")
    gguf_file = write_gguf(
        base, tmp_path / "model.gguf", dense_type=gguf.GGMLQuantizationType[ggml_type]
    )
    adapter = save_new_adapter(moejax.load(base), tmp_path / "adapter")
    run_cli("convert", gguf_file, tmp_path / "converted", "--expand", "--format", "safetensors")
    assert_adapter_accepted(gguf_file, adapter)
    assert_adapter_accepted(tmp_path / "converted", adapter)
    assert_adapter_accepted(base, save_new_adapter(moejax.load(gguf_file), tmp_path / "from-gguf"))


def test_fine_tune_of_published_mxfp4_experts_is_rejected(make_checkpoint, run_cli, tmp_path):
    base = make_checkpoint("mxfp4")
    adapter = save_new_adapter(moejax.load(base), tmp_path / "adapter")
    expanded = tmp_path / "expanded"
    run_cli("convert", base, expanded, "--expand", "--format", "safetensors")
    for name in ("moejax.json", "moejax_checksums.json"):  # as another tool would write it
        (expanded / name).unlink()
    assert_adapter_accepted(expanded, adapter)
    assert_adapter_rejected(
        write_perturbed_checkpoint(expanded, tmp_path / "tuned", EXPERTS_TENSOR), adapter
    )


def test_base_that_was_edited_in_memory_is_what_the_adapter_records(base, tmp_path):
    model = moejax.load(base, mesh="data=1")
    kernel = get_variables(model)["model/layers/1/self_attn/o_proj/kernel"]
    kernel.set_value(jax.device_put(-np.asarray(kernel[...]), kernel[...].sharding))
    moejax.save(model, tmp_path / "edited", format="safetensors")
    adapter = save_new_adapter(model, tmp_path / "adapter")
    assert_adapter_accepted(tmp_path / "edited", adapter)
    assert_adapter_rejected(base, adapter, "1 different tensor")


@pytest.mark.slow
def test_adapter_of_a_random_model_belongs_to_its_seed(tmp_path):
    config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
    for seed in (0, 1):
        model = moejax.random_model(config, seed=seed)
        moejax.save(model, tmp_path / f"seed-{seed}", format="safetensors")
    model = moejax.random_model(config, quantize="decoder=W4")
    adapter = save_new_adapter(model, tmp_path / "adapter")
    assert_adapter_accepted(tmp_path / "seed-0", adapter)
    assert_adapter_rejected(tmp_path / "seed-1", adapter)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["inkling", "north-nvfp4"])
def test_quantized_family_keeps_its_base(family, run_cli, tmp_path):
    adapter = save_new_adapter(moejax.load(FAMILIES_DIRECTORY / family), tmp_path / "adapter")
    run_cli(
        "convert",
        FAMILIES_DIRECTORY / family,
        tmp_path / "quantized",
        "--quantize",
        "decoder=W3 embed=W2",
    )
    run_cli("convert", tmp_path / "quantized", tmp_path / "expanded", "--expand")
    assert_adapter_accepted(tmp_path / "quantized", adapter)
    assert_adapter_accepted(tmp_path / "expanded", adapter)


def test_check_reads_a_bounded_number_of_bytes_and_completes_after_loading(tmp_path, monkeypatch):
    base = write_case("square", tmp_path / "base", num_hidden_layers=8)
    adapter = save_new_adapter(moejax.load(base), tmp_path / "adapter")
    fine_tune = write_perturbed_checkpoint(base, tmp_path / "fine-tune", EXPERTS_TENSOR)
    monkeypatch.setattr(samples, "MAX_READ_BYTES", 1000)
    read_bytes = []
    fill_buffer = LazyTensor.fill_buffer

    def read_and_count_bytes(tensor, index, output):
        if "lora" not in tensor.name:
            read_bytes.append(output.nbytes)
        fill_buffer(tensor, index, output)

    with monkeypatch.context() as patch:
        patch.setattr(LazyTensor, "fill_buffer", read_and_count_bytes)
        read_adapter(adapter, ModelCheckpoint(fine_tune))
    assert 0 < sum(read_bytes) <= 1000
    assert_adapter_rejected(fine_tune, adapter, "1 different tensor")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 3}, "is of version 3, and this moejax reads versions 1 to 2"),
        ({"base_fingerprint": "429119e97b9a3165"}, "invalid base_fingerprint"),
    ],
)
def test_invalid_record_is_rejected(base, adapter, tmp_path, overrides, message):
    record_file = shutil.copytree(adapter, tmp_path / "copy") / "moejax_adapter.json"
    record_file.write_text(json.dumps(json.loads(record_file.read_text()) | overrides))
    with pytest.raises(moejax.MoejaxError, match=message):
        moejax.load(base, adapter=record_file.parent)


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [True, False])
def test_training_resumes_only_on_the_same_weights(base, fine_tune, tmp_path, has_adapter):
    def train_copy(source):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        model = moejax.load(shutil.copytree(source, tmp_path / "model"), mesh="data=1")
        if has_adapter:
            moejax.add_lora(model, "q_proj")
        options = {"steps": 1, "batch_size": 1, "optimizer": "sgd", "progress": False}
        records = [{"tokens": list(range(16))}]
        return moejax.finetune(model, records, checkpoints=tmp_path / "run", **options)

    expected = train_copy(base)
    key = "base weights" if has_adapter else "initial weights"
    with pytest.raises(moejax.MoejaxError, match=f"differs in its {key}:"):
        train_copy(fine_tune)
    assert train_copy(base) == expected
