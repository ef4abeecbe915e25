"""moondream2 and Phi: the vision file, its activations and the chat template."""

import gguf
import numpy as np
import pytest

import moejax
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from tests.support.config_cases import ACTIVATION_INPUTS, GOLDEN_FILE
from tests.support.family_models import load_family_model, parse_edited_config
from tests.support.helpers import assert_trees_equal, edit_json, get_float32_weights
from tests.support.writers import finish_gguf, rewrite_gguf, write_letter_tokenizer

CONFIG_GOLDEN = np.load(GOLDEN_FILE)


def swap_mlp_names(tensor_name):
    replacements = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return ".".join(replacements.get(part, part) for part in tensor_name.split("."))


def test_vision_file_is_selected_and_mapped_by_its_shapes(copy_checkpoint):
    directory = copy_checkpoint("moondream")
    text_file = directory / "text.gguf"
    rewrite_gguf(directory / "mmproj.gguf", swap_mlp_names)
    other_projector = gguf.GGUFWriter(directory / "another-mmproj.gguf", "clip")
    other_projector.add_string("clip.projector_type", "gemma3")
    finish_gguf(other_projector)
    (directory / "a-broken-mmproj.gguf").write_bytes(b"GGUF")
    expected = get_float32_weights(load_family_model("moondream"))
    assert_trees_equal(get_float32_weights(moejax.load(text_file)), expected)

    (directory / "mmproj.gguf").unlink()
    with pytest.raises(moejax.MoejaxError, match="a-broken-mmproj.gguf is truncated"):
        moejax.load(text_file)
    (directory / "a-broken-mmproj.gguf").unlink()
    assert moejax.load(text_file).vision is None


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "quick_gelu", "silu"])
def test_vision_activation_matches_transformers(name):
    vision_config = {"hidden_act": name, "num_hidden_layers": 1}
    model = moejax.abstract_model(parse_edited_config("phi", {"vision_config": vision_config}))
    outputs = model.vision.layers[0].mlp.activation(ACTIVATION_INPUTS)
    np.testing.assert_allclose(outputs, CONFIG_GOLDEN[f"activation/{name}"], atol=1e-6)


def test_phi_keeps_template_and_eos_token_of_its_tokenizer(copy_checkpoint):
    directory = copy_checkpoint("phi")
    messages = [{"role": "user", "content": "Hi"}]
    edit_json(directory / "config.json", lambda config: config.update(eos_token_id=None))
    for template, expected_text in {None: "\n\nQuestion: Hi\n\nAnswer:", "Own": "Own"}.items():
        write_letter_tokenizer(directory, ["</s>"], eos_token="</s>", chat_template=template)
        checkpoint = ModelCheckpoint(directory)
        tokenizer = read_tokenizer(checkpoint)
        assert tokenizer.decode(tokenizer.encode(messages)) == expected_text
    [example] = moejax.read_examples([{"text": "Hi"}], tokenizer, checkpoint.config)
    assert example.tokens[-1] == 90
