"""Combinations of features. The reference is always unquantized weights on one device."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import openai
import optax
import pytest

import moejax
from moejax.cli.main import main
from moejax.loading import restore
from tests.support.cases import TINY_DIRECTORY, write_case
from tests.support.draft_cases import write_draft
from tests.support.family_cases import FAMILIES_DIRECTORY, make_media_inputs, make_prompt
from tests.support.helpers import (
    add_random_lora,
    edit_json,
    get_float32_weights,
    write_byte_tokenizer,
)

MESH = "data=2,expert=2,tensor=2"
SINGLE_DEVICE = {"mesh": "data=1", "dtype": "float32"}
GOLDEN = np.load(FAMILIES_DIRECTORY / "expected.npz")
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}
MODEL_OPERATIONS = {
    "call": lambda model: model([[1, 2]]),
    "generate": lambda model: moejax.Engine(model).generate([[1, 2]]),
    "trace": lambda model: moejax.trace(model, [[1, 2]]),
    "token_logprobs": lambda model: moejax.token_logprobs(model, [[1, 2]]),
    "finetune": lambda model: moejax.finetune(model, [{"tokens": [1, 2]}]),
    "merge_lora": moejax.merge_lora,
}


@pytest.fixture
def forbid_weight_reads(monkeypatch):
    monkeypatch.delattr(restore, "restore_params")


def write_merged_checkpoint(source, adapter, output_directory, *options):
    """Writes `source` dequantized to float32, with `adapter` merged into it."""
    arguments = [source, output_directory, "--adapter", adapter, "--expand", "--dtype", "float32"]
    assert main(["convert", *map(str, arguments), *options]) == 0
    return output_directory


def predict_greedy_tokens(model, prompt, output_tokens, **media_inputs):
    """Returns the token that one forward pass predicts at each position of `output_tokens`."""
    logits = model([prompt + output_tokens[:-1]], **media_inputs)
    return logits[0, -len(output_tokens) :].argmax(-1).tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning for /v1/completions
def test_server_with_quantized_weights_mesh_adapter_and_draft(tmp_path):
    source = write_case("mxfp4", tmp_path / "source", num_hidden_layers=4, vocab_size=272)
    draft = write_draft("z-lab", tmp_path / "draft")
    edit_json(draft / "config.json", lambda config: config.update(vocab_size=272))
    adapter = tmp_path / "lora"
    moejax.save_adapter(add_random_lora(moejax.load(source, **SINGLE_DEVICE)), adapter)
    write_byte_tokenizer(source)
    merged = write_merged_checkpoint(source, adapter, tmp_path / "merged")
    reference_engine = moejax.Engine.load(merged, **SINGLE_DEVICE)

    prompt = "Once upon a time"
    messages = [{"role": "user", "content": "A number?"}]
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    settings = {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 24}
    command = [sys.executable, "-m", "moejax", "serve", source, "--port", "0", "--no-warm-up"]
    command += ["--mesh", MESH, "--dtype", "float32", "--batch-size", "2"]
    command += ["--adapter", adapter, "--draft", draft]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready_line = next(line for line in server.stderr if line.startswith("serving"))
            base_url = re.search(r"http\S+", ready_line)[0]
            with openai.OpenAI(base_url=base_url, api_key="none") as client:
                text_response = client.completions.create(
                    model="any", prompt=prompt, logprobs=1, **settings
                )
                chat_response = client.chat.completions.create(
                    model="any", messages=messages, response_format=response_format, **settings
                )
        finally:
            server.kill()

    references = reference_engine.generate(prompt, logprobs=1, **settings)
    for choice, reference in zip(text_response.choices, references, strict=True):
        assert choice.text == reference.text
        expected_logprobs = [entry.logprob for entry in reference.logprobs]
        np.testing.assert_allclose(choice.logprobs.token_logprobs, expected_logprobs, atol=1e-3)
    references = reference_engine.generate([messages], json_schema=SCHEMA, **settings)
    for choice, reference in zip(chat_response.choices, references, strict=True):
        assert (choice.message.content or "") == reference.text
        assert (getattr(choice.message, "reasoning", None) or "") == reference.reasoning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("gpt-oss", "experts=mxfp4 attention=W6/g16"),
        pytest.param("qwen3-moe", "decoder=W5/g16 embed=W8", marks=pytest.mark.exhaustive),
    ],
)
def test_quantize_save_reshard_finetune_merge_and_export(name, plan, run_cli, tmp_path):
    quantized = tmp_path / "quantized"
    saved = tmp_path / "saved"
    run_cli("quantize", FAMILIES_DIRECTORY / name, quantized, "--plan", plan, "--tokens", 0)
    moejax.save(moejax.load(quantized, mesh="expert=4", dtype="float32"), saved, format="orbax")

    model = moejax.load(saved, mesh="data=2,tensor=2", dtype="float32")
    moejax.add_lora(model, "attention,router,experts")
    tokens = make_prompt()
    losses = moejax.finetune(model, [{"tokens": tokens}], steps=5, learning_rate=0.01).training
    assert losses[-1] < 0.8 * losses[0]
    adapter = tmp_path / "lora"
    moejax.save_adapter(model, adapter)
    tuned_logits = model([tokens])

    merged = tmp_path / "merged"
    exported = tmp_path / "exported"
    moejax.merge_lora(model)
    moejax.save(model, merged, format="safetensors")
    run_cli("convert", merged, exported, "--format", "safetensors", "--expand")
    exported_model = moejax.load(exported, **SINGLE_DEVICE)
    np.testing.assert_allclose(exported_model([tokens]), tuned_logits, atol=1e-3)

    streamed = tmp_path / "streamed"
    write_merged_checkpoint(saved, adapter, streamed, "--format", "safetensors")
    exported_weights = get_float32_weights(exported_model)
    for path, expected in get_float32_weights(moejax.load(streamed, **SINGLE_DEVICE)).items():
        np.testing.assert_allclose(exported_weights[path], expected, atol=1e-5, err_msg=path)
    assert json.loads((streamed / "config.json").read_text())["merged_adapters"] == 1
    with pytest.raises(moejax.MoejaxError, match="has other weights"):
        moejax.load(merged, adapter=adapter)


@pytest.mark.slow
@pytest.mark.usefixtures("force_speculation")
@pytest.mark.parametrize(
    ("name", "draft"),
    [("gpt-oss", "lookup"), pytest.param("inkling", "mtp", marks=pytest.mark.exhaustive)],
)
def test_quantized_sharded_steered_model_with_adapter_generates_and_trains(name, draft, tmp_path):
    source = tmp_path / "quantized"
    adapter = tmp_path / "lora"
    plan = "decoder=W4/g16 lm_head=W8/g16"
    assert main(["convert", str(FAMILIES_DIRECTORY / name), str(source), "--quantize", plan]) == 0
    moejax.save_adapter(add_random_lora(moejax.load(source, **SINGLE_DEVICE)), adapter)

    def apply_interventions(model):
        vector = np.linspace(-1, 1, model.config.hidden_size)
        steered = moejax.steer(model, 0, vector, positions=slice(3, None))
        return moejax.mask_experts(steered, None, 1)

    merged = write_merged_checkpoint(source, adapter, tmp_path / "merged")
    reference_model = apply_interventions(moejax.load(merged, layers=2, **SINGLE_DEVICE))
    model = moejax.load(source, mesh=MESH, dtype="float32", adapter=adapter, layers=2)
    model = apply_interventions(model)

    prompt = GOLDEN[f"{name}/prompt"].tolist()
    media_inputs = make_media_inputs(name)
    engine = moejax.Engine(model, draft=draft, chunk_size=16)
    for completion in engine.generate([prompt], **media_inputs, n=2, max_tokens=8, ignore_eos=True):
        expected = predict_greedy_tokens(reference_model, prompt, completion.tokens, **media_inputs)
        assert completion.tokens == expected

    tokens = np.array([make_prompt()])
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-3),
        moejax.trace(model, tokens),
        moejax.trace(reference_model, tokens),
    )
    expected_loss = -float(moejax.token_logprobs(reference_model, tokens).sum()) / (tokens.size - 1)
    trainer = moejax.Trainer(model, optax.adam(1e-2))
    assert trainer.step((tokens,)) == pytest.approx(expected_loss, abs=1e-3)
    assert trainer.step((tokens,)) < expected_loss


@pytest.mark.usefixtures("forbid_weight_reads")
@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        (TINY_DIRECTORY / "hf", {"batch_size": 0}, "batch_size must be"),
        (TINY_DIRECTORY / "hf", {"context": 10**9}, "context must be"),
        (TINY_DIRECTORY / "hf", {"draft": 3}, "draft must be"),
        (TINY_DIRECTORY / "hf", {"draft": "mtp"}, "no multi-token-prediction"),
        (TINY_DIRECTORY / "hf", {"max_tokens": 3}, "unknown option 'max_tokens'"),
        (
            FAMILIES_DIRECTORY / "inkling",
            {"draft": "mtp", "quantize": {"rules": [], "drop_prefixes": ["model.mtp."]}},
            "no multi-token-prediction",
        ),
    ],
)
def test_engine_load_rejects_options_before_reading_weights(source, options, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.Engine.load(source, **options)


@pytest.mark.usefixtures("forbid_weight_reads")
def test_engine_load_rejects_draft_that_reads_truncated_layers(tmp_path):
    source = write_case("square", tmp_path / "source", num_hidden_layers=4)
    with pytest.raises(moejax.MoejaxError, match="reads past the model's 2 layers"):
        moejax.Engine.load(source, layers=2, draft=write_draft("z-lab", tmp_path / "draft"))


@pytest.mark.parametrize("operation", MODEL_OPERATIONS)
def test_abstract_model_is_rejected(operation):
    model = moejax.abstract_model(moejax.GptOssConfig.tiny(), mesh="data=1")
    moejax.add_lora(model)
    with pytest.raises(moejax.MoejaxError, match="abstract model has no weights"):
        MODEL_OPERATIONS[operation](model)


@pytest.mark.parametrize("operation", [name for name in MODEL_OPERATIONS if name != "call"])
def test_source_string_is_rejected_as_model(operation):
    with pytest.raises(moejax.MoejaxError, match="expected a model.*moejax.load"):
        MODEL_OPERATIONS[operation]("openai/gpt-oss-20b")
