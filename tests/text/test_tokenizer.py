"""Loading a tokenizer: its chat templates and settings, wherever they are stored."""

import json

import pytest
import tokenizers

import moejax
from moejax import MoejaxError
from moejax.loading.model_checkpoint import read_config
from moejax.loading.tokenizer import load_tokenizer, resolve_tokenizer
from moejax.text.conversation import Conversation
from moejax.text.conversion import convert_gguf_tokenizer
from moejax.text.tokenizer import add_tokenizer_json, read_tokenizer_files
from tests.support.cases import TINY_DIRECTORY
from tests.support.chat_cases import WEATHER_TOOL, render_text
from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.harmony_cases import CUSTOM_HARMONY_TEMPLATE
from tests.support.helpers import HARMONY_TOKENS, run_python, write_byte_tokenizer
from tests.support.template_cases import SIMPLE_TEMPLATE, make_template_tokenizer

GREETING = {"role": "user", "content": "Hi"}


@pytest.fixture
def load_template(tmp_path):
    def load_template_tokenizer(template, special_tokens=HARMONY_TOKENS, **tokenizer_config):
        write_byte_tokenizer(tmp_path, special_tokens, chat_template=template, **tokenizer_config)
        return load_tokenizer(tmp_path)

    return load_template_tokenizer


def build_gguf_files(**metadata):
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *HARMONY_TOKENS]
    vocabulary = {
        "tokenizer.ggml.pre": "gpt-4o",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * len(HARMONY_TOKENS),
    }
    return convert_gguf_tokenizer(vocabulary | metadata)


def test_unavailable_harmony_vocabulary_suggests_tokenizer_option(tmp_path):
    code = """if True:
        from moejax.cli.main import main
        assert main(["generate", "checkpoints/gpt-oss-20b", "Hello"]) == 1"""
    stderr = run_python("-c", code, TIKTOKEN_ENCODINGS_BASE=tmp_path).stderr
    assert "has no tokenizer" in stderr
    assert "pass tokenizer= (--tokenizer)" in stderr


def test_text_prompt_without_tokenizer_is_rejected():
    with pytest.raises(MoejaxError, match="no tokenizer of 512 tokens"):
        moejax.Engine.load(TINY_DIRECTORY / "hf").generate(["Hello"])


@pytest.mark.parametrize(
    ("template", "message", "expected_message"),
    [
        (None, {}, "no chat template; .*--raw"),
        ("{{ messages.__class__.__mro__ }}", {}, "chat template failed.*unsafe"),
        ("{{ raise_exception('no users') }}", {}, "chat template failed: no users"),
        ("{{ 'a'.index('b') }}", {}, "chat template failed: substring not found"),
        (SIMPLE_TEMPLATE, {"role": "<s>"}, "a message must have a role"),
        (SIMPLE_TEMPLATE, {"content": "\ud800"}, "not valid Unicode"),
    ],
)
def test_encode_rejects_unrenderable_conversation(tmp_path, template, message, expected_message):
    with pytest.raises(MoejaxError, match=expected_message):
        make_template_tokenizer(tmp_path, template).encode(
            [{"role": "user", "content": "Hi"} | message]
        )


def test_template_files_take_precedence_over_tokenizer_config(load_template, tmp_path):
    assert render_text(load_template("<|start|>config")) == "<|start|>config"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "<|start|>json"}')
    assert render_text(load_tokenizer(tmp_path)) == "<|start|>json"
    (tmp_path / "chat_template.jinja").write_text("<|start|>jinja")
    assert render_text(load_tokenizer(tmp_path)) == "<|start|>jinja"


@pytest.mark.parametrize("location", ["config", "directory", "gguf"])
def test_tool_use_template_renders_conversations_with_tools(load_template, tmp_path, location):
    default = "plain"
    tool_use = "<tool_call>{{ tools[0].function.name }}"
    if location == "gguf":
        key = "tokenizer.chat_template"
        files = build_gguf_files(**{key: default, f"{key}.tool_use": tool_use})
        tokenizer = read_tokenizer_files(files, "model.gguf")
    elif location == "directory":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
        (tmp_path / "chat_template.jinja").write_text(default)
        tokenizer = load_template(None, [])
    else:
        templates = {"default": default, "tool_use": tool_use, "rag": "unused"}
        entries = [{"name": name, "template": text} for name, text in templates.items()]
        tokenizer = load_template(entries, [])
    assert render_text(tokenizer) == "plain"
    assert render_text(tokenizer, tools=[WEATHER_TOOL]) == "<tool_call>weather"


def test_gguf_template_and_boundary_tokens_are_applied():
    metadata = {"tokenizer.chat_template": CUSTOM_HARMONY_TEMPLATE}
    for name, token_id in {"bos": 256, "eos": 257}.items():
        metadata[f"tokenizer.ggml.{name}_token_id"] = token_id
        metadata[f"tokenizer.ggml.add_{name}_token"] = True
    tokenizer = read_tokenizer_files(build_gguf_files(**metadata), "model.gguf")
    assert tokenizer.decode(tokenizer.encode("a")) == f"{HARMONY_TOKENS[0]}a{HARMONY_TOKENS[1]}"
    assert render_text(tokenizer).startswith("<|start|>system<|message|>You are Ledger")


def test_add_bos_token_applies_without_tokenizer_json():
    tokenizer_config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {"1": {"content": "<s>", "special": True}},
        "bos_token": "<s>",
        "add_bos_token": True,
    }
    files = {"vocab.json": b'{"a": 0}', "merges.txt": b""}
    files["tokenizer_config.json"] = json.dumps(tokenizer_config).encode()
    assert read_tokenizer_files(add_tokenizer_json(files, "qwen"), "qwen").encode("a") == [1, 0]


def test_tokens_outside_tokenizer_json_are_applied(load_template, tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    tokenizer = load_template("{{ eos_token }}", ["</s>"])
    assert (tokenizer.encode([GREETING]), tokenizer.eos_token_ids) == ([256], (256,))
    added_tokens = {"257": {"content": "<think>", "special": False}}
    tokenizer = load_template(None, ["</s>"], added_tokens_decoder=added_tokens)
    assert tokenizer.encode("<think>") == [257]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "<|im_start|>system\n{{ messages[0].content if messages[1] }}<|im_end|>\n<|im_start|>"
            "user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n<|im_start|>assistant\n\n",
            "<|im_start|>system\nHi<|im_end|>",
        ),
        ("{{ 'Q: ' + messages[0].content }}", "<|im_start|>system\nHi<|im_end|>"),
        ("Dictation: <|audio_start|><|audio_pad|><|audio_end|>", "Dictation: "),
    ],
    ids=["equivalent", "text only", "customized"],
)
def test_speech_model_uses_its_template_if_customized(load_template, template, expected):
    tokenizer = load_template(template, ["<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"])
    tokenizer = resolve_tokenizer(tokenizer, read_config(FAMILIES_DIRECTORY / "qwen3-asr"))
    conversation = Conversation.from_messages([GREETING]).with_attachments([("audio", b"")])
    assert tokenizer.decode(tokenizer.encode(conversation)).startswith(expected)


def test_moondream_uses_checkpoint_template(load_template):
    config = read_config(FAMILIES_DIRECTORY / "moondream")
    tokenizer = resolve_tokenizer(load_template("Q: {{ messages[0].content }}", []), config)
    conversation = Conversation.from_messages([GREETING]).with_attachments([("image", b"")])
    assert tokenizer.decode(tokenizer.encode(conversation)) == "Q: Hi"
