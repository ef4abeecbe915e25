"""Images and audio in prompts, through the model, the engine and the command line."""

import base64
import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import moejax
from moejax.cli.main import main
from tests.support.family_cases import (
    AUDIO_TOKEN_ID,
    BOS_TOKEN_ID,
    FAMILIES_DIRECTORY,
    IMAGE_TOKEN_ID,
    make_audio,
    make_image,
    make_media_inputs,
    make_prompt,
)
from tests.support.media import encode_audio, encode_image
from tests.support.writers import write_letter_tokenizer

THREE_TOKENS = {"max_tokens": 3, "ignore_eos": True}
CLI_OPTIONS = ["--mesh=data=1", "--dtype=float32", "--max-tokens=3", "--ignore-eos", "--json"]


@functools.cache
def load_family(name):
    return moejax.load(FAMILIES_DIRECTORY / name, mesh="data=1", dtype="float32")


def get_logprobs(completion):
    return [entry.logprob for entry in completion.logprobs]


def test_qwen3_asr_rejects_audio_over_twenty_minutes():
    model = moejax.abstract_model(moejax.Qwen3AsrConfig.tiny())
    with pytest.raises(moejax.MoejaxError, match="lasts 1201.0 seconds.*at most 1200"):
        model.audio.preprocess_signal(np.zeros(1201 * 16000, np.float32))


@pytest.mark.slow
def test_generate_expands_placeholders_and_keys_prefix_cache_on_media():
    golden = np.load(FAMILIES_DIRECTORY / "expected.npz")
    engine = moejax.Engine(load_family("inkling"), chunk_size=16)
    tokens = make_prompt(num_image_tokens=1, num_audio_tokens=1)
    media = make_media_inputs("inkling")
    other_media = media | {"audio": media["audio"][::-1] / 50}
    [other_completion] = engine.generate([tokens], **other_media, **THREE_TOKENS, logprobs=0)
    [completion] = engine.generate([tokens], **media, **THREE_TOKENS, logprobs=0)
    assert completion.tokens == golden["inkling/greedy"].tolist()[:3]
    assert completion.logprobs != other_completion.logprobs
    [cached_completion] = engine.generate([tokens], **media, **THREE_TOKENS)
    assert cached_completion.reused == len(golden["inkling/prompt"])

    batch = engine.generate(
        [tokens] * 2,
        image=media["image"],
        audio=[other_media["audio"], media["audio"]],
        **THREE_TOKENS,
        logprobs=0,
    )
    for actual, expected in zip(batch, (other_completion, completion), strict=True):
        np.testing.assert_allclose(get_logprobs(actual), get_logprobs(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "tokens", "media", "expected_message"),
    [
        ("qwen3", [[1]], {"image": make_image()}, "accepts only text: "),
        ("moondream", [[1]], {"audio": make_audio(1)}, "accepts only text and image"),
        ("qwen3-asr", [[1]], {"audio": make_audio(1)}, "0 placeholders .token 94. for 1 audio"),
        ("moondream", [[IMAGE_TOKEN_ID] * 3], {"image": [make_image()] * 2}, "3 placeholders"),
        ("moondream", [[IMAGE_TOKEN_ID, 1] * 9], {"image": make_image()}, "must be contiguous"),
        ("moondream", [[1], [2]], {"image": [make_image()] * 3}, "image has 3 entries"),
        (
            "moondream",
            [[1]],
            {"image": [make_image()] * 228 + [b""]},
            "images and audio exceed the context length",
        ),
        (
            "moondream",
            [[1] * 2040],
            {"image": make_image()},
            "2050 tokens, which exceeds the model's context length",
        ),
    ],
)
def test_generate_rejects_media_that_does_not_match_prompt(name, tokens, media, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.Engine(load_family(name)).generate(tokens, **media)


def test_model_call_validates_placeholder_count():
    with pytest.raises(moejax.MoejaxError, match=r"needs 9 placeholders \(token 95\)"):
        load_family("moondream")([make_prompt(num_image_tokens=1)], image=make_image())


def test_moondream_builds_same_prompt_from_messages_and_command_line(tmp_path, capsys):
    directory = shutil.copytree(FAMILIES_DIRECTORY / "moondream", tmp_path / "model")
    write_letter_tokenizer(directory)
    png_bytes = encode_image(Image.fromarray(make_image()))
    image_path = tmp_path / "a b.png"
    image_path.write_bytes(png_bytes)
    engine = moejax.Engine.load(directory, mesh="data=1", dtype="float32")
    question = engine.tokenizer.encode("\n\nQuestion: Who\n\nAnswer:")
    prompt = [BOS_TOKEN_ID, *[IMAGE_TOKEN_ID] * 9, *question]
    [expected] = engine.generate([prompt], image=make_image(), **THREE_TOKENS)

    def build_messages(url):
        parts = [{"type": "text", "text": "Who"}, {"type": "image_url", "image_url": {"url": url}}]
        return [{"role": "user", "content": parts}]

    data_url = f"data:image/png;base64,{base64.b64encode(png_bytes).decode()}"
    reply = engine.chat(build_messages(data_url), **THREE_TOKENS)
    assert reply.tokens == expected.tokens
    assert reply.reused == 10 + len(question)
    assert main(["generate", str(directory), "Who", "--image", str(image_path), *CLI_OPTIONS]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens

    for url in (str(image_path), f"file://{image_path}", "http://127.0.0.1/a"):
        with pytest.raises(moejax.MoejaxError, match="cannot refer to files or URLs"):
            engine.chat(build_messages(url))


def test_qwen3_asr_builds_same_prompt_from_messages_and_command_line(tmp_path, capsys):
    special_tokens = [
        "<|im_start|>",
        "<|im_end|>",
        "<|audio_start|>",
        "<|audio_end|>",
        "<|audio_pad|>",
    ]
    directory = shutil.copytree(FAMILIES_DIRECTORY / "qwen3-asr", tmp_path / "model")
    write_letter_tokenizer(directory, special_tokens)
    engine = moejax.Engine.load(directory, mesh="data=1", dtype="float32")
    assert engine.tokenizer.encode("<|audio_pad|>") == [AUDIO_TOKEN_ID]
    audio_path = tmp_path / "a.wav"
    audio_path.write_bytes(encode_audio([make_audio(1)], 16000, "pcm_f32le", "wav"))
    for prompt_arguments in ([], ["Names"]):
        context_text = "".join(prompt_arguments)
        expected_prompt = (
            f"<|im_start|>system\n{context_text}<|im_end|>\n<|im_start|>user\n<|audio_start|>"
            f"{'<|audio_pad|>' * 13}<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        )
        request = engine.prepare_request(
            [{"role": "user", "content": context_text}], audio=make_audio(1)
        )
        assert request.prompt_token_ids == [engine.tokenizer.encode(expected_prompt)]
        arguments = [str(directory), *prompt_arguments, "--audio", str(audio_path), *CLI_OPTIONS]
        assert main(["generate", *arguments]) == 0
        [expected] = engine.generate(expected_prompt, audio=make_audio(1), **THREE_TOKENS)
        assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens


def test_checkpoint_template_positions_each_media_input(tmp_path):
    template = (
        "{% for part in messages[0].content %}"
        "{{ {'image': '<i>', 'audio': '<a>'}.get(part.type, part.text) }}{% endfor %}"
    )
    write_letter_tokenizer(
        tmp_path, ["<a>", "<i>"], first_special_id=AUDIO_TOKEN_ID, chat_template=template
    )
    engine = moejax.Engine(load_family("inkling"), tmp_path)
    flac_bytes = encode_audio([make_audio(0.1)], 16000, "flac", "flac")
    parts = [
        {"type": "text", "text": "a"},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(flac_bytes).decode()}},
        {"type": "text", "text": "b"},
    ]
    request = engine.prepare_request(
        [{"role": "user", "content": parts}], image=make_image()[:4, :5]
    )
    [tokens] = request.prompt_token_ids
    assert engine.tokenizer.decode(tokens) == "<i><i>a<a><a>b"
