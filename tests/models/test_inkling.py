"""Inkling's multi-token prediction, convolutions, encoders and published quantization recipe."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

import moejax
from moejax.cli.main import main
from moejax.loading.abstract import get_quantized_weights
from moejax.loading.model_checkpoint import read_config
from moejax.models.inkling.config import VisionConfig
from moejax.models.inkling.encoders import plan_vision_scales
from tests.support.config_cases import DMEL_RANGE, GOLDEN_FILE, RESCALE_CASES
from tests.support.family_cases import (
    FAMILIES_DIRECTORY,
    make_image,
    make_media_inputs,
    make_prompt,
)
from tests.support.family_models import (
    FAMILY_GOLDEN,
    GREEDY_OPTIONS,
    SINGLE_DEVICE_OPTIONS,
    get_golden_greedy_tokens,
    get_golden_prompt,
    load_family_model,
    parse_edited_config,
    read_config_with_processor,
)
from tests.support.generation import compute_draft_logits
from tests.support.helpers import get_float32_weights
from tests.support.manifests import read_manifest

CONFIG_GOLDEN = np.load(GOLDEN_FILE)


@pytest.mark.slow
def test_mtp_logits_match_transformers(force_speculation):
    model = load_family_model("inkling")
    prompt = get_golden_prompt("inkling")
    greedy_tokens = get_golden_greedy_tokens("inkling")
    media_inputs = make_media_inputs("inkling")
    engine = moejax.Engine(model, draft="mtp", chunk_size=16)
    engine.generate([prompt[-2:]], max_tokens=1)  # fewer tokens than there are MTP layers
    logits = compute_draft_logits(engine, prompt[-2:], greedy_tokens[0])
    np.testing.assert_allclose(logits, FAMILY_GOLDEN["inkling/guesses_after_two"], atol=1e-4)
    engine.generate([prompt], **media_inputs, max_tokens=1)
    logits = compute_draft_logits(engine, prompt, greedy_tokens[0], **media_inputs)
    np.testing.assert_allclose(logits, FAMILY_GOLDEN["inkling/guesses"], atol=1e-4)
    [completion] = engine.generate([prompt], **media_inputs, **GREEDY_OPTIONS)
    assert completion.tokens == greedy_tokens
    assert engine.statistics.drafted > 20

    # The cache entries of those proposals and of rejected draft tokens must be overwritten.
    context_tokens = prompt + greedy_tokens[:-1]
    fresh_engine = moejax.Engine(model, draft="mtp", chunk_size=16)
    fresh_engine.generate([context_tokens], **media_inputs, max_tokens=1)
    expected = compute_draft_logits(fresh_engine, context_tokens, greedy_tokens[-1], **media_inputs)
    logits = compute_draft_logits(engine, context_tokens, greedy_tokens[-1], **media_inputs)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.slow
def test_published_recipe_quantizes_experts_and_drops_mtp(tmp_path):
    recipe = read_manifest("inkling.quant-plan")["recipe"]
    recipe["rules"][0]["pattern"] = recipe["rules"][0]["pattern"].replace("[3-9]", "[2-9]")
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    command = ["quantize", FAMILIES_DIRECTORY / "inkling", tmp_path / "out", "--tokens", 0]
    assert main([*map(str, command), "--recipe", str(tmp_path / "recipe.json")]) == 0
    model = moejax.load(tmp_path / "out", **SINGLE_DEVICE_OPTIONS)
    quantized_weights = get_quantized_weights(model)
    assert [weight.scheme.bits for weight in quantized_weights.values()] == [3] * 3

    reference_model = jax.tree.map(lambda array: array, load_family_model("inkling"))
    dequantized_weights = get_float32_weights(model)
    for path in quantized_weights:
        projection = getattr(reference_model.model.layers[2].mlp.experts, path.split("/")[-2])
        projection.kernel[...] = dequantized_weights[path]
    tokens = [get_golden_prompt("inkling")]
    media_inputs = make_media_inputs("inkling")
    expected = reference_model(tokens, **media_inputs)
    np.testing.assert_allclose(model(tokens, **media_inputs), expected, atol=1e-4)
    with pytest.raises(moejax.MoejaxError, match="no multi-token-prediction layers"):
        moejax.Engine.load(tmp_path / "out", draft="mtp")


@pytest.mark.slow
def test_convolutions_do_not_cross_packed_sequence_boundaries():
    model = load_family_model("inkling")
    first = make_prompt(seed=1)[:9]
    second = make_prompt(seed=2)[:7]
    packed_logprobs = moejax.token_logprobs(model, [first + second], segments=[[1] * 9 + [2] * 7])
    expected = moejax.token_logprobs(model, [second])
    np.testing.assert_allclose(packed_logprobs[:, 9:], expected, atol=1e-5)
    assert expected[0, 1:].max() < 0


def test_vision_scales_match_transformers():
    for sizes in [(2, 40, 4), (2, 40, 3), (2, 14, 2), (4, 36, 5), (2, 16, 3)]:
        num_frames, patch_size, num_layers = sizes
        config = VisionConfig(
            temporal_patch_size=num_frames, patch_size=patch_size, n_layers=num_layers
        )
        expected = FAMILY_GOLDEN[f"inkling/scales/{sizes}"][:, [0, 1, 3]]
        np.testing.assert_array_equal(np.array(plan_vision_scales(config)), expected)


def test_processor_dmel_range_gives_levels_of_transformers(tmp_path):
    model = moejax.abstract_model(read_config_with_processor(tmp_path, "inkling", DMEL_RANGE))
    [(levels, frame_count)] = model.audio.preprocess_signal(make_media_inputs("inkling")["audio"])
    np.testing.assert_array_equal(levels[:frame_count], CONFIG_GOLDEN["dmel_levels"])


def test_rms_floor_amplifies_only_quieter_audio():
    audio = make_media_inputs("inkling")["audio"]
    rms = np.sqrt(np.mean(audio**2)).item()
    audio_config = DMEL_RANGE | {"audio_rms_norm_floor": rms}
    config = parse_edited_config("inkling", {"audio_config": audio_config})
    encoder = moejax.abstract_model(config).audio
    [(levels, frame_count)] = encoder.preprocess_signal(audio / 64)
    np.testing.assert_array_equal(levels[:frame_count], CONFIG_GOLDEN["dmel_levels"])
    assert encoder.preprocess_signal(audio * 64)[0].features.sum() > levels.sum()


@pytest.mark.parametrize("case_index", range(len(RESCALE_CASES)))
def test_processor_rescales_images_to_size_of_transformers(tmp_path, case_index):
    fraction, max_long_edge = RESCALE_CASES[case_index]
    keys = {"rescale_image_frac": fraction, "rescale_image_max_upscaled_long_edge": max_long_edge}
    config = read_config_with_processor(tmp_path, "inkling", {"image_processor": keys})
    height, width = CONFIG_GOLDEN["rescaled_sizes"][case_index].tolist()
    resized = np.asarray(Image.fromarray(make_image()).resize((width, height), Image.LANCZOS))
    default_encoder = moejax.abstract_model(parse_edited_config("inkling", {})).vision
    chunks = moejax.abstract_model(config).vision.preprocess_signal(make_image())
    np.testing.assert_equal(chunks, default_encoder.preprocess_signal(resized))


@pytest.mark.slow
def test_processor_normalization_is_applied_and_saved(tmp_path, copy_checkpoint):
    source = copy_checkpoint("inkling")
    default_model = moejax.load(source, **SINGLE_DEVICE_OPTIONS)
    defaults = default_model.config.vision_config
    # The new statistics normalize 2 * pixels + 51 as the defaults normalize pixels.
    keys = {
        "image_mean": [2 * mean + 0.2 for mean in defaults.image_mean],
        "image_std": [2 * std for std in defaults.image_std],
    }
    (source / "preprocessor_config.json").write_text(json.dumps(keys))
    model = moejax.load(source, **SINGLE_DEVICE_OPTIONS)
    pixels = make_image()[:4, :4].astype(np.int32)[None] // 3
    expected = default_model.vision(pixels, 1)
    np.testing.assert_allclose(model.vision(2 * pixels + 51, 1), expected, atol=1e-4)
    moejax.save(model, tmp_path / "saved", format="safetensors")
    assert read_config(tmp_path / "saved") == model.config
