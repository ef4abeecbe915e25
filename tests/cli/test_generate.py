"""`moejax generate`, with one prompt and with a file of them."""

import json
from unittest import mock

import pytest

import moejax
from moejax.checkpoint.reader import CheckpointReader
from moejax.cli.main import main
from moejax.files.io import lock_file
from tests.support.cases import TINY_DIRECTORY
from tests.support.helpers import run_python, write_byte_tokenizer

OPTIONS = ["--mesh", "data=1", "--dtype", "float32", "--max-tokens", "6"]
RECORDS = [
    {"id": "b", "prompt": "Première\u2028ligne"},
    {"id": 7, "prompt": [5, 6, 7]},
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"id": "a\ud83d", "messages": None, "prompt": "Première\u2028ligne"},
]


@pytest.fixture
def run_generate(tokenizer_checkpoint_directory, capsys):
    """A function that runs the command, checks its status, and returns the captured output."""

    def run_command(*arguments, status=0):
        source = str(tokenizer_checkpoint_directory)
        assert main(["generate", source, *OPTIONS, *map(str, arguments)]) == status
        return capsys.readouterr()

    return run_command


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "prompts.jsonl"
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS]
    path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
    return path


def test_generate_script_prints_completion_and_devices(tmp_path):
    tokenizer = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    options = ["--tokenizer", tokenizer, "--max-tokens", "5", "--json"]
    result = run_python(
        "scripts/generate.py", TINY_DIRECTORY / "tensorstore", "Hi", *options, JAX_NUM_CPU_DEVICES=4
    )
    assert len(json.loads(result.stdout)["tokens"]) == 5
    assert "devices: 4 x cpu; mesh: data=1,expert=4,tensor=1" in result.stderr
    assert "the token limit truncated the completion (--max-tokens 5)" in result.stderr


def test_generate_applies_chat_format_unless_raw(run_generate, tokenizer_checkpoint_directory):
    engine = moejax.Engine.load(tokenizer_checkpoint_directory, mesh="data=1", dtype="float32")
    chat_completion = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=6)
    [raw_completion] = engine.generate(["Hi"], max_tokens=6)
    assert chat_completion.tokens != raw_completion.tokens
    assert json.loads(run_generate("Hi", "--json").out)["tokens"] == chat_completion.tokens
    assert run_generate("--raw", "Hi").out == raw_completion.text + "\n"


def test_generate_opens_checkpoint_once(run_generate):
    with mock.patch.object(
        CheckpointReader, "__init__", autospec=True, side_effect=CheckpointReader.__init__
    ) as constructor:
        run_generate("--raw", "Hi")
    assert constructor.call_count == 1


@pytest.mark.slow
def test_input_file_keeps_ids_and_order_with_bom_and_crlf(
    run_generate, input_path, tokenizer_checkpoint_directory
):
    stdout = run_generate("--input", input_path, "--batch-size", 2).out
    results = [json.loads(line) for line in stdout.split("\n")[:-1]]
    assert [result["id"] for result in results] == ["b", 7, 2, "a\ud83d"]
    engine = moejax.Engine.load(tokenizer_checkpoint_directory, mesh="data=1", dtype="float32")
    assert results[1]["tokens"] == engine.generate([[5, 6, 7]], max_tokens=6)[0].tokens
    crlf_content = input_path.read_bytes().replace(b"\n", b"\r\n\r\n").strip()
    input_path.write_bytes(b"\xef\xbb\xbf" + crlf_content)
    assert run_generate("--input", input_path).out == stdout


@pytest.mark.slow
def test_truncated_output_resumes_to_identical_file(run_generate, input_path, tmp_path):
    output_path = tmp_path / "results.jsonl"
    arguments = ["--input", input_path, "--output", output_path, "--temperature", 1, "--seed", 3]
    run_generate(*arguments)
    expected = output_path.read_bytes()
    line_end = expected.index(b"\n")
    mid_character = expected.index("è".encode()) + 1
    for length in (3, mid_character, line_end, line_end + 1, len(expected) - 5):
        output_path.write_bytes(expected[:length])
        run_generate(*arguments)
        assert output_path.read_bytes() == expected
    stderr = run_generate(*arguments).err
    assert "already has 4 of 4 results" in stderr
    assert "devices" not in stderr


@pytest.mark.parametrize(
    "content", [None, b"my notes", b'{"id": "b", "prompt": "other", "finish_reason": "stop"}\n']
)
def test_unrelated_output_file_is_left_unchanged(run_generate, input_path, tmp_path, content):
    """With no `content`, the output is the input file itself."""
    output_path = tmp_path / "other.txt" if content else input_path
    content = content or input_path.read_bytes()
    output_path.write_bytes(content)
    stderr = run_generate("--input", input_path, "--output", output_path, status=1).err
    assert "cannot resume" in stderr
    assert output_path.read_bytes() == content


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("{'prompt': 'x'}", "line 5 is not valid JSON"),
        ('{"text": "x"}', 'line 5 must be an object with either "prompt" or "messages"'),
        ('{"id": 7, "prompt": "x"}', "line 5 repeats the id 7"),
        ('{"prompt": [999]}', "line 5: token id 999 is out of range"),
        ('{"prompt": ""}', "line 5: the prompt is empty"),
    ],
)
def test_invalid_record_is_reported_before_loading(
    run_generate, input_path, line, expected_message
):
    input_path.write_bytes(input_path.read_bytes() + line.encode())
    output = run_generate("--input", input_path, status=1)
    assert expected_message in output.err
    assert output.err.count("\n") == 1
    assert not output.out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "give either a prompt or --input"),
        (["Hi", "--quantize", "W9"], "unknown quantize"),
        (["Hi", "--top-p", "0.5"], "--top-p has no effect without --temperature"),
        (["Hi", "--temperature", "-1"], "temperature must be"),
        (["--input", "/nowhere/prompts.jsonl"], "prompts.jsonl is missing"),
    ],
)
def test_generate_reports_error_in_one_line(run_generate, arguments, expected_message):
    stderr = run_generate(*arguments, status=1).err
    assert stderr.startswith("moejax: error: ")
    assert expected_message in stderr
    assert stderr.count("\n") == 1


def test_generate_rejects_locked_output_file(run_generate, input_path, tmp_path):
    output_path = tmp_path / "results.jsonl"
    with lock_file(output_path):
        stderr = run_generate("--input", input_path, "--output", output_path, status=1).err
    assert "another run" in stderr
