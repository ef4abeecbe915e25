"""Minimal chat templates with each model's delimiters, and helpers that parse a scripted reply."""

import random

import tokenizers

from moejax.generation.outputs import Completion, Logprob, OutputProcessor
from moejax.loading.tokenizer import load_tokenizer
from moejax.text.conversation import Conversation
from moejax.text.templates.chat_format import TemplateFormat
from moejax.text.tokenizer import Tokenizer
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.helpers import write_byte_tokenizer

SIMPLE_TEMPLATE = """\
{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<s>assistant:{% endif %}"""
TOOLS_TEMPLATE = (
    "{% if tools %}Use <|tool_call|> with {{ tools | tojson }}{% endif %}" + SIMPLE_TEMPLATE
)
_TURNS = """{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>
{%- endfor %}<s>assistant:"""
_NO_THINKING = "{% if enable_thinking is false %}<think></think>{% endif %}"
TEMPLATES = {
    "granite": "{# <|tool_call|> #}" + _TURNS,
    "qwen": "{# <tool_call> #}" + _TURNS + _NO_THINKING,
    "qwen-thinking": "{# <tool_call> #}" + _TURNS + "<think>\n",
    "coder": "{# <tool_call><function= #}" + _TURNS,
    "deepseek": "{# </think> #}" + _TURNS,
    "north": "{# <|START_ACTION|> #}" + _TURNS + "<|START_THINKING|>",
    "inkling": "{# <|content_thinking|><|content_invoke_tool_json|> #}"
    + _TURNS
    + "<|message_model|>",
    "asr": "{# <|audio_pad|> #}",
}
DELIMITERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<asr_text>"]
DELIMITERS += [
    f"<|{boundary}_{block}|>"
    for boundary in ("START", "END")
    for block in ("THINKING", "TEXT", "ACTION")
]
DELIMITERS += [
    f"<|content_{content_type}|>" for content_type in ("thinking", "text", "invoke_tool_json")
]
DELIMITERS += ["<|end_message|>", "<|message_model|>"]
QUESTION = [{"role": "user", "content": "Hi"}]
PARAMETERS = make_object_schema(["city"], city={"type": "string"}, days={"type": "integer"})
TOOLS = [make_tool("weather", parameters=PARAMETERS), make_tool("clock")]
JSON_CALL = '{"name": "weather", "arguments": {"city": "Lima"}}'
BLOCK = f"<tool_call>\n{JSON_CALL}\n</tool_call>"


def make_template_tokenizer(directory, template=SIMPLE_TEMPLATE):
    tokenizer_config = {"chat_template": template, "eos_token": {"content": "</s>"}}
    return load_tokenizer(
        write_byte_tokenizer(directory, ["<s>", "</s>", "<|tool_call|>"], **tokenizer_config)
    )


def build_tokenizer(directory, *, is_special, **tokenizer_config):
    """Returns a byte-level tokenizer. `is_special` makes the delimiters special tokens."""
    write_byte_tokenizer(directory, ["<s>", "</s>"], eos_token="</s>", **tokenizer_config)
    path = str(directory / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=is_special) for text in DELIMITERS])
    tokenizer.save(path)
    return load_tokenizer(directory)


def build_template(vocabulary, template_name):
    return TemplateFormat(TEMPLATES[template_name], vocabulary, {"eos_token": "</s>"})


class ChunkVocabulary:
    """A vocabulary with a token for each of `chunks`, which may start or end inside a delimiter."""

    def __init__(self, chunks):
        self._texts = ["</s>", *chunks]
        self.special_token_ids = {"</s>": 0}
        self.token_bytes = [text.encode() for text in self._texts]

    def encode_plain_text(self, text):
        return []

    def decode(self, tokens):
        return "".join(self._texts[token] for token in tokens)


def split_text_randomly(text, seed):
    generator = random.Random(seed)
    chunks = []
    while text:
        length = generator.choice([1, 2, 3, 7, 15, 90])
        chunks.append(text[:length])
        text = text[length:]
    return chunks


def generate_pieces(chat_format, tokens, messages=QUESTION, stop=(), **options):
    """Returns the engine's pieces for `tokens`. Without a stop token, the reply is truncated."""
    parser = chat_format.create_parser(Conversation.from_messages(messages, **options))
    processor = OutputProcessor(0, parser, len(tokens), chat_format.stop_tokens, stop)
    return [processor.process_token(token, logprob=Logprob(token, 0.0, {})) for token in tokens]


def parse_reply(tokenizer, template_name, reply, **options):
    chat_format = build_template(tokenizer.vocabulary, template_name)
    return Completion.from_pieces(generate_pieces(chat_format, tokenizer.encode(reply), **options))


def build_chunk_tokenizer(template_name, chunks):
    vocabulary = ChunkVocabulary(chunks)
    return Tokenizer(vocabulary, build_template(vocabulary, template_name))
