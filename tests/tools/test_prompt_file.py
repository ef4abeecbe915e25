"""`moejax generate --input`: the settings of each record, and the checks before a run resumes."""

import json
import shutil

import numpy as np
import pytest

import moejax
from moejax.cli.main import main
from tests.support.cases import TINY_DIRECTORY
from tests.support.chat_cases import make_tool
from tests.support.helpers import ROOT

SOURCE = ROOT / "checkpoints/tiny-gpt-oss"
DEFAULT_OPTIONS = {"--mesh": "data=1", "--dtype": "float32", "--max-tokens": 3}
QUESTION = {"role": "user", "content": "Hi"}


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_generate(source, options):
    arguments = [
        option if value is True else f"{option}={value}"
        for option, value in (DEFAULT_OPTIONS | options).items()
    ]
    return main(["generate", str(source), *arguments])


@pytest.fixture
def forbid_weight_reads(monkeypatch):
    monkeypatch.setattr(
        "moejax.loading.restore.restore_params", lambda *_, **__: pytest.fail("weights were loaded")
    )


@pytest.mark.slow
def test_record_settings_match_the_engine(tmp_path, capsys):
    engine = moejax.Engine.load(SOURCE, mesh="data=1", dtype="float32", batch_size=1)
    default_chat = [{"role": "system", "content": "Be brief."}, QUESTION]
    french_chat = [{"role": "system", "content": "Use French."}, QUESTION]
    sampling = {"temperature": 2, "top_k": 50, "top_p": 0.9, "seed": 4}
    tools = {"tools": [make_tool("clock")], "tool_choice": "required", "max_tokens": 40}
    schema = {"json_schema": {"enum": [{"a": 1}]}, "max_tokens": 30}
    cases = [
        ({"system": None, "label": 1, "reasoning": "A reference."}, default_chat, {}),
        ({"system": "Use French."}, french_chat, {}),
        ({"max_tokens": 1.0}, default_chat, {"max_tokens": 1}),
        ({"reasoning": {"effort": "low"}}, default_chat, {"reasoning_effort": "low"}),
        ({"raw": True, "stop": "e", "max_tokens": 9}, "Hi", {"stop": "e", "max_tokens": 9}),
        (sampling | {"raw": True}, "Hi", sampling),
        (tools, default_chat, tools),
        (schema, default_chat, schema),
    ]
    records = [{"prompt": "Hi", "logprobs": 0} | fields for fields, _, _ in cases]
    unseeded = [{"prompt": "Hi", "raw": True, "temperature": 99, "max_tokens": 9}] * 2
    path = write_records(tmp_path / "prompts.jsonl", *records, *unseeded)
    options = {"--input": path, "--system": "Be brief.", "--batch-size": 1}
    assert run_generate(SOURCE, options) == 0
    *results, first, second = map(json.loads, capsys.readouterr().out.split("\n")[:-1])
    assert first["tokens"] != second["tokens"]
    for result, (_, prompt, settings) in zip(results, cases, strict=True):
        [expected] = engine.generate([prompt], **{"max_tokens": 3, "logprobs": 0} | settings)
        assert result["tokens"] == expected.tokens
        logprobs = [entry["logprob"] for entry in result["logprobs"]]
        np.testing.assert_allclose(
            logprobs, [entry.logprob for entry in expected.logprobs], atol=1e-3
        )
    assert json.loads(results[-1]["text"]) == {"a": 1}


@pytest.mark.usefixtures("forbid_weight_reads")
@pytest.mark.parametrize(
    ("fields", "options", "expected_message"),
    [
        ({"n": 2}, {}, "line 1: n is not supported"),
        ({"frequency_penalty": 1}, {}, "line 1: frequency_penalty is not supported"),
        ({"image": "cat.png"}, {}, 'line 1: "image" is not supported'),
        ({"Max Tokens": 5}, {}, 'line 1: "Max Tokens" must be spelled "max_tokens"'),
        ({"max_tokens": "5"}, {}, "line 1: max_tokens must be"),
        ({"max_tokens": 0}, {}, "line 1: max_tokens=0 gives no result"),
        ({"tools": [{}]}, {}, "line 1: a tool must be a function"),
        ({"json_schema": {"type": "x"}}, {}, "line 1: the JSON schema cannot be used"),
        ({"prompt": [1], "system": "a"}, {}, 'line 1: "system" is part of the chat format'),
        (
            {"tools": [make_tool("clock")]},
            {"--raw": True},
            "line 1: tools is part of the chat format",
        ),
        ({"prompt": [1]}, {"--system": "a"}, "--system has no effect"),
        ({"prompt": [QUESTION]}, {"--raw": True}, "--raw has no effect"),
    ],
)
def test_inapplicable_key_is_rejected_before_loading(
    tmp_path, capsys, fields, options, expected_message
):
    path = write_records(tmp_path / "prompts.jsonl", {"prompt": "Hi"} | fields)
    assert run_generate(SOURCE, {"--input": path} | options) == 1
    assert expected_message in capsys.readouterr().err


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Returns a directory with a model, two prompts, and their results."""
    directory = tmp_path_factory.mktemp("finished")
    shutil.copytree(TINY_DIRECTORY / "hf", directory / "model")
    write_records(directory / "prompts.jsonl", {"prompt": [5, 6, 7]}, {"prompt": [8, 9]})
    paths = {"--input": directory / "prompts.jsonl", "--output": directory / "results.jsonl"}
    assert run_generate(directory / "model", paths | {"--batch-size": 1}) == 0
    return directory


@pytest.fixture
def resume_run(finished_run, tmp_path):
    """Copies `finished_run` into `tmp_path`, and returns a function that runs it again."""
    shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
    paths = {"--input": tmp_path / "prompts.jsonl", "--output": tmp_path / "results.jsonl"}
    return lambda options: run_generate(tmp_path / "model", paths | options)


def change_one_weight(directory):
    path = next((directory / "model").glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    return {}


def change_config(directory):
    path = directory / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": 3}))
    return {}


def change_record(directory):
    write_records(directory / "prompts.jsonl", {"prompt": [5, 6, 7], "stop_token_ids": [4]})
    return {}


def add_adapter(directory):
    model = moejax.load(directory / "model", mesh="data=1", dtype="float32")
    moejax.add_lora(model, targets="attention", rank=1)
    moejax.save_adapter(model, directory / "adapter")
    return {"--adapter": directory / "adapter"}


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (change_one_weight, "weights was"),
        (change_config, "config was"),
        (change_record, "stop_tokens was the default and is now [4]"),
        (add_adapter, "adapter was the default"),
        (lambda _: {"--tokenizer": SOURCE}, "tokenizer was the default"),
        (lambda _: {"--dtype": "bfloat16"}, "dtype was"),
        (lambda _: {"--quantize": "lm_head=W8"}, "quantize was the default"),
        (lambda _: {"--max-tokens": 4}, "max_tokens was 3 and is now 4"),
        (lambda _: {"--temperature": 1}, "temperature was the default and is now 1.0"),
        (lambda _: {"--ignore-eos": True}, "ignore_eos was the default and is now true"),
    ],
)
def test_resume_rejects_a_difference(
    resume_run, tmp_path, capsys, request, change, expected_message
):
    options = change(tmp_path)
    request.getfixturevalue("forbid_weight_reads")
    output = tmp_path / "results.jsonl"
    torn_content = output.read_bytes()[:-9]
    output.write_bytes(torn_content)
    assert resume_run(options) == 1
    assert expected_message in capsys.readouterr().err
    assert output.read_bytes() == torn_content


def test_resume_accepts_another_path_mesh_and_batch_size(resume_run, tmp_path, capsys):
    assert (
        resume_run({"--mesh": "data=2", "--batch-size": 1, "--seed": 3, "--draft": "lookup"}) == 0
    )
    assert "already has 2 of 2 results" in capsys.readouterr().err


def test_resume_accepts_results_without_a_description(resume_run, tmp_path, capsys):
    output = tmp_path / "results.jsonl"
    expected_line = output.read_text().splitlines()[1]
    old_line = (
        '{"id": 0, "prompt": [5, 6, 7], "tokens": [1], "text": "", "reasoning": "", '
        '"finish_reason": "length"}'
    )
    output.write_text(old_line)
    assert resume_run({}) == 0
    assert output.read_text().splitlines() == [old_line, expected_line]
    assert "kept unverified" in capsys.readouterr().err
    assert resume_run({"--max-tokens": 4}) == 1
