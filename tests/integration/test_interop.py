"""Exchanges checkpoints and adapters with transformers, PEFT, mlx-lm and compressed-tensors."""

import json
import shutil

import numpy as np
import pytest

import moejax
from moejax.loading.abstract import get_quantized_weights
from moejax.lora.peft_config import validate_config
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY, make_prompts
from tests.support.family_cases import FAMILIES_DIRECTORY, make_prompt
from tests.support.helpers import (
    add_random_lora,
    assert_trees_equal,
    edit_json,
    get_float32_weights,
)
from tests.support.writers import write_gguf, write_original_checkpoint

# These import torch, so they load only when a test uses them.
lazy from tests.golden.generate_model_golden import compute_logits, load_reference_model
lazy from tests.golden.generate_quantization_golden import NVFP4, compress_weight

pytestmark = pytest.mark.peers


def compute_transformers_logits(directory, token_ids):
    import torch

    with torch.no_grad():
        return compute_logits(load_reference_model(directory), token_ids)


def test_transformers_loads_converted_easydel_checkpoint(tmp_path, tiny_golden):
    for name in ("tensorstore", "tensorstore-newest"):
        moejax.save(moejax.load(TINY_DIRECTORY / name), tmp_path / name, format="safetensors")
        actual = compute_transformers_logits(tmp_path / name, tiny_golden["input_ids"])
        np.testing.assert_allclose(actual, tiny_golden["logits"], atol=1e-4)


@pytest.mark.parametrize("source_format", ["gguf", "original", "granite"])
def test_transformers_loads_saved_checkpoint(
    make_checkpoint, tmp_path, transformers_golden, monkeypatch, source_format
):
    monkeypatch.setattr("moejax.checkpoint.formats.safetensors.MAX_SHARD_BYTES", 100_000)
    case = "granite" if source_format == "granite" else "mxfp4"
    source = make_checkpoint(case)
    if source_format == "gguf":
        source = write_gguf(source, tmp_path / "model.gguf")
    elif source_format == "original":
        source = write_original_checkpoint(source, tmp_path / "original")
    moejax.save(moejax.load(source), tmp_path / case, format="safetensors")
    actual = compute_transformers_logits(tmp_path / case, make_prompts(case))
    np.testing.assert_allclose(actual, transformers_golden[f"{case}/logits"], atol=1e-4)


@pytest.mark.parametrize(
    "targets", ["attention,router,experts", "gate_up_proj", "down_proj,v_proj"]
)
@pytest.mark.parametrize("case", ["odd", "granite"])
def test_peft_loads_saved_adapter(make_checkpoint, tmp_path, transformers_golden, case, targets):
    import peft
    import torch

    base = make_checkpoint(case)
    model = moejax.load(base, mesh="data=1", dtype="float32")
    moejax.save_adapter(add_random_lora(model, targets), tmp_path)
    with torch.no_grad():
        actual = compute_logits(
            peft.PeftModel.from_pretrained(load_reference_model(base), tmp_path), make_prompts(case)
        )
    np.testing.assert_allclose(actual, model(make_prompts(case)), atol=1e-4)
    assert np.abs(actual - transformers_golden[f"{case}/logits"]).max() > 0.01


@pytest.mark.parametrize(
    "overrides",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": r".*\.1\.self_attn\.[qo]_proj"},
        {"exclude_modules": ["0.self_attn.v_proj"]},
        {"exclude_modules": ".*o_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"use_rslora": True},
    ],
    ids=str,
)
def test_adapter_config_is_applied_as_peft_applies_it(make_checkpoint, tmp_path, overrides):
    import peft
    import torch

    base = make_checkpoint("granite")
    adapter = shutil.copytree(DATA_DIRECTORY / "peft/granite", tmp_path / "adapter")
    token_ids = make_prompts("granite")
    options = {"adapter": adapter, "mesh": "data=1", "dtype": "float32"}
    unchanged = get_float32_weights(moejax.load(base, **options))
    edit_json(adapter / "adapter_config.json", lambda config: config.update(overrides))
    model = moejax.load(base, **options)
    assert "use_rslora" in overrides or get_float32_weights(model).keys() < unchanged.keys()
    with torch.no_grad():
        reference = peft.PeftModel.from_pretrained(load_reference_model(base), adapter)
        np.testing.assert_allclose(
            model(token_ids), compute_logits(reference, token_ids), atol=1e-4
        )


def test_every_lora_config_key_has_an_accepted_default():
    import peft

    config = json.loads(json.dumps(peft.LoraConfig().to_dict()))
    assert validate_config(config, "the default config") is None


def test_adapter_rejects_a_base_that_peft_merged(make_checkpoint, tmp_path):
    import peft

    base = make_checkpoint("granite")
    moejax.save_adapter(add_random_lora(moejax.load(base), "v_proj"), tmp_path / "adapter")
    reference = load_reference_model(base)
    reference.save_pretrained(tmp_path / "copy")
    moejax.load(tmp_path / "copy", adapter=tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    with pytest.raises(moejax.MoejaxError, match="2 different tensors .*v_proj"):
        moejax.load(tmp_path / "merged", adapter=tmp_path / "adapter")


def test_transformers_loads_mxfp4_experts_in_some_layers(make_checkpoint, tmp_path):
    recipe = {"mode": "mxfp4", "rules": [{"pattern": "layers/1/mlp/experts"}]}
    model = moejax.load(make_checkpoint("square"), quantize=recipe, mesh="data=1", dtype="float32")
    moejax.save(model, tmp_path / "mxfp4", format="safetensors")
    actual = compute_transformers_logits(tmp_path / "mxfp4", make_prompts("square"))
    np.testing.assert_allclose(actual, model(make_prompts("square")), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "quantize"),
    [
        ("square", {"mode": "mxfp4", "rules": [{"pattern": "down_proj"}]}),
        ("square", "experts=W4"),
        ("granite", "mxfp4"),
    ],
    ids=["one projection", "affine", "another family"],
)
@pytest.mark.filterwarnings("ignore:these experts were not expanded")
def test_transformers_rejects_quantization_that_it_cannot_read(
    make_checkpoint, tmp_path, case, quantize
):
    model = moejax.load(make_checkpoint(case), quantize=quantize, mesh="data=1")
    moejax.save(model, tmp_path / "saved", format="safetensors")
    with pytest.raises(ValueError, match="quant_method"):
        load_reference_model(tmp_path / "saved")


@pytest.mark.parametrize("case", ["square", "granite"])
def test_load_reads_mlx_lm_quantized_model(make_checkpoint, tmp_path, case):
    import mlx.core as mx
    from mlx_lm import utils

    source = make_checkpoint(case)
    moejax.save(moejax.load(source), tmp_path / "in", format="safetensors")
    if case == "square":  # mlx-lm takes gpt-oss's experts only as [out, in]
        tensors = mx.load(str(source / "model.safetensors"))
        for name in [name for name in tensors if name.endswith("_proj")]:
            tensors[f"{name}.weight"] = tensors.pop(name).swapaxes(1, 2)
        mx.save_safetensors(str(tmp_path / "in/model.safetensors"), tensors)
    mlx_model, config = utils.load_model(tmp_path / "in")
    mlx_model, config = utils.quantize_model(
        mlx_model, config, 32, 5, quant_predicate=lambda *_: True
    )
    utils.save_model(tmp_path / "out", mlx_model)
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    model = moejax.load(tmp_path / "out", dtype="float32", mesh="expert=2")
    assert len(get_quantized_weights(model)) == (17 if case == "granite" else 18)
    moejax.save_adapter(add_random_lora(moejax.load(source), "q_proj"), tmp_path / "adapter")
    moejax.load(tmp_path / "out", adapter=tmp_path / "adapter")  # the same base, so it is accepted
    mlx_model.set_dtype(mx.float32)
    expected = np.array(mlx_model(mx.array(make_prompts(case)[:, :8])))
    # Its YaRN bounds are rounded, so gpt-oss is compared where there is no rotation.
    positions = np.s_[:, :1] if case == "square" else np.s_[:]
    np.testing.assert_allclose(
        model(make_prompts(case)[:, :8])[positions], expected[positions], atol=1e-3
    )


def test_load_reads_compressed_tensors_dense_layers(make_checkpoint):
    from safetensors.torch import load_file, save_file

    directory = make_checkpoint("square")
    expected = {}
    tensors = load_file(directory / "model.safetensors")
    for name, quantization_args in {
        "q_proj": {"num_bits": 4, "group_size": 32, "symmetric": False},
        "k_proj": {"num_bits": 8, "strategy": "channel"},
        "o_proj": NVFP4,
    }.items():
        module_name = f"model.layers.0.self_attn.{name}"
        parts, expected[name] = compress_weight(
            tensors.pop(f"{module_name}.weight").float(), **quantization_args
        )
        tensors |= {f"{module_name}.{key}": part.contiguous() for key, part in parts.items()}
    save_file(tensors, directory / "model.safetensors")
    models = [moejax.load(directory, mesh=mesh, dtype="float32") for mesh in ("data=1", "tensor=4")]
    for name, values in expected.items():
        actual = get_float32_weights(models[1])[f"model/layers/0/self_attn/{name}/kernel"].T
        np.testing.assert_allclose(actual, values, rtol=2**-7 if name == "o_proj" else 0, atol=1e-7)
    np.testing.assert_allclose(*(model(make_prompts("square")) for model in models), atol=1e-3)
    moejax.save(models[1], directory / "saved")
    assert_trees_equal(
        get_float32_weights(moejax.load(directory / "saved")), get_float32_weights(models[0])
    )


@pytest.mark.parametrize("name", ["north", "inkling", "phi", "qwen3-moe-mixed", "qwen3-asr"])
def test_transformers_and_peft_load_each_family(tmp_path, name):
    """The config is generated by moejax, with no key copied from the source."""
    import peft
    import torch
    import transformers

    model = moejax.load(FAMILIES_DIRECTORY / name, mesh="data=1", dtype="float32")
    token_ids = [make_prompt()]
    moejax.save(model, tmp_path / "base", format="safetensors", config=model.config)
    model_class = getattr(transformers, model.config.architecture)
    reference, report = model_class.from_pretrained(tmp_path / "base", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        np.testing.assert_allclose(
            compute_logits(reference, token_ids), model(token_ids), atol=1e-4
        )
        moejax.save_adapter(add_random_lora(model), tmp_path / "a")
        adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "a")
        np.testing.assert_allclose(compute_logits(adapted, token_ids), model(token_ids), atol=1e-4)
