"""Abstract models of published sizes match the tensor lists of the published checkpoints."""

import json
import math

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import moejax
from moejax.loading.abstract import get_quantized_weights
from moejax.loading.memory import count_parameters
from moejax.loading.model_checkpoint import ModelCheckpoint, parse_config
from moejax.utils.memory import count_bytes, count_device_bytes
from moejax.utils.pytree import get_param_shapes
from tests.support.generation import build_abstract_step
from tests.support.manifests import read_manifest, write_inkling_headers, write_moondream_header
from tests.support.writers import write_safetensors_header

NORTH_CONFIG = {
    "model_type": "cohere2_moe",
    "vocab_size": 262144,
    "hidden_size": 2048,
    "num_hidden_layers": 49,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "intermediate_size": 768,
    "first_k_dense_replace": 1,
    "prefix_dense_intermediate_size": 3072,
    "rms_norm_eps": 1e-6,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
    "tie_word_embeddings": None,
}
# The next two have the authors' keys.
INKLING_CONFIG = {
    "model_type": "inkling_mm_model",
    "eos_token_id": 200006,
    "text_config": {
        "vocab_size": 201024,
        "unpadded_vocab_size": 200058,
        "hidden_size": 6144,
        "num_hidden_layers": 66,
        "num_attention_heads": 64,
        "model_max_length": 1048576,
        "intermediate_size": 3072,
        "dense_intermediate_size": 24576,
        "dense_mlp_idx": 2,
        "local_layer_ids": [index for index in range(66) if index % 6 < 5],
        "log_scaling_n_floor": 128000,
    },
    "audio_config": {"n_mel_bins": 80, "mel_vocab_size": 16},
    "vision_config": {"patch_size": 40, "n_layers": 4},
    "mtp_config": {"num_nextn_predict_layers": 8, "local_layer_ids": [0, 2, 4, 5, 6, 7]},
}
QWEN3_ASR_CONFIG = {
    "model_type": "qwen3_asr",
    "thinker_config": {
        "audio_config": {
            "d_model": 640,
            "encoder_layers": 18,
            "encoder_attention_heads": 10,
            "encoder_ffn_dim": 2560,
            "downsample_hidden_size": 336,
        },
        "text_config": {
            "vocab_size": 151936,
            "hidden_size": 512,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
        },
    },
}


def get_stored_shapes(model, library):
    """Returns the name and shape of each tensor in `library`'s checkpoint of `model`."""
    param_shapes = get_param_shapes(model)
    stored_shapes = {}
    for name, specs in model.weight_maps[library].group_paths_by_stored_name(param_shapes).items():
        first_path, first_spec = next(iter(specs.items()))
        leading_shape = param_shapes[first_path][:-1]
        out_features = sum(param_shapes[path][-1] for path in specs)
        if first_spec.transposed:
            stored_shapes[name] = [*leading_shape[:-1], out_features, leading_shape[-1]]
        else:
            stored_shapes[name] = [*leading_shape, out_features]
    return stored_shapes


def test_north_mini_code_has_published_size_and_layer_types():
    model = moejax.abstract_model(parse_config(NORTH_CONFIG), mesh="data=1")
    assert count_parameters(model) == 30_484_303_872
    layers = list(enumerate(model.model.layers))
    assert [index for index, layer in layers if not layer.self_attn.window] == [*range(0, 49, 4)]
    assert [index for index, layer in layers if not layer.self_attn.rope] == [*range(4, 49, 4)]


def test_inkling_and_its_recipe_match_manifest(run_cli, tmp_path):
    manifest = write_inkling_headers(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(INKLING_CONFIG))
    options = {"dtype": None, "mesh": AbstractMesh((64,), ("expert",))}
    model = ModelCheckpoint(tmp_path).build_abstract_model(quantize=None, **options)
    expected_shapes = {name: entry["shape"] for name, entry in manifest["manifest"].items()}
    assert get_stored_shapes(model, "transformers") == expected_shapes
    assert count_bytes(model) == manifest["summary"]["source_bytes"]

    checkpoint = ModelCheckpoint(tmp_path, quantize=manifest["recipe"])
    quantized_model = checkpoint.build_abstract_model(quantize=checkpoint.recipe, **options)
    assert count_bytes(quantized_model) == manifest["summary"]["output_bytes"]
    assert quantized_model.mtp is None
    recipe_file = tmp_path / "recipe.json"
    report = run_cli("quantize", tmp_path, "--recipe", recipe_file, "--dry-run", "--json")
    assert report["summary"] == manifest["summary"]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_inkling_shards_and_lowers_for_64_devices(platform):
    device = AbstractDevice("TPU v6 lite", 1, "tpu") if platform == "tpu" else None
    mesh = AbstractMesh((16, 4), ("expert", "tensor"), abstract_device=device)
    model = moejax.abstract_model(parse_config(INKLING_CONFIG), mesh=mesh)
    assert round(count_parameters(model) / 1e9) == 952
    assert count_device_bytes(model) < 1.15 * count_bytes(model) / 64
    query_len = 512 if platform == "tpu" else 1
    step, arguments = build_abstract_step(
        model, batch_size=1, query_len=query_len, num_slots=1, capacity=4096
    )
    assert jax.export.export(step, platforms=[platform])(*arguments).nr_devices == 64


def test_moondream2_matches_gguf_dump(tmp_path):
    manifest = write_moondream_header(tmp_path / "model.gguf")
    model = ModelCheckpoint(tmp_path).build_abstract_model(dtype=None, quantize=None, mesh="data=1")
    expected_shapes = {entry["name"]: entry["shape"][::-1] for entry in manifest["tensors"]}
    expected_shapes["token_embd.weight"] = [51200, 2048]
    assert get_stored_shapes(model, "gguf") == expected_shapes
    assert count_parameters(model) == manifest["num_params"]
    schemes = {str(weight.scheme) for weight in get_quantized_weights(model).values()}
    assert schemes == {"W4/g32/sym", "W6/g16/sym"}
    assert model.config.rope.get_rotary_dim(64) == 32


def test_qwen3_asr_and_its_plan_match_manifest(tmp_path):
    manifest = read_manifest("qwen3-asr.quant-plan")
    tied_model = moejax.abstract_model(parse_config(QWEN3_ASR_CONFIG), mesh="data=1")
    assert count_parameters(tied_model) == 392_868_416
    tied_shapes = get_stored_shapes(tied_model, "mlx")
    vector_shapes = {name: shape for name, shape in tied_shapes.items() if len(shape) == 1}
    assert len(vector_shapes) == 300
    assert sum(map(math.prod, vector_shapes.values())) == 189_552

    shapes = vector_shapes | {name: entry["shape"] for name, entry in manifest["tensors"].items()}
    tensors = {name: ("BF16", shape) for name, shape in shapes.items()}
    write_safetensors_header(tmp_path / "model.safetensors", tensors)
    checkpoint = ModelCheckpoint(tmp_path, QWEN3_ASR_CONFIG)
    model = checkpoint.build_abstract_model(dtype=None, quantize=manifest["plan"], mesh="data=1")
    assert get_stored_shapes(model, "mlx") == shapes
    group_sizes = {
        model.weight_maps["mlx"].get_stored_spec(path, weight.shape).name: weight.scheme.group
        for path, weight in get_quantized_weights(model).items()
    }
    assert group_sizes == {name: entry["group"] for name, entry in manifest["tensors"].items()}
