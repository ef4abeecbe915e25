"""`inspect` and `quantize --dry-run` reproduce published tensor lists from header-only files."""

from tests.support.manifests import read_manifest, write_inkling_headers, write_moondream_header
from tests.support.writers import write_safetensors_header

# The report has these keys for a quantized tensor, and the published manifest does not.
QUANTIZATION_KEYS = ("cols", "n_groups", "group", "symmetric")


def test_inkling_quantization_plan_matches_manifest(run_cli, tmp_path):
    expected = write_inkling_headers(tmp_path)
    command = ["quantize", tmp_path, "--recipe", tmp_path / "recipe.json", "--dry-run"]
    report = run_cli(*command, "--json")
    assert report["recipe"] == expected["recipe"]
    assert report["summary"] == expected["summary"]
    assert list(report["manifest"]) == list(expected["manifest"])
    assert len(report["manifest"]) == 1552
    for name, entry in report["manifest"].items():
        extra_values = [entry.pop(key) for key in QUANTIZATION_KEYS if key in entry]
        assert entry == expected["manifest"][name]
        assert len(extra_values) == (len(QUANTIZATION_KEYS) if "bits" in entry else 0)
    assert "It leaves 44.39 GB of the budget of 483.18 GB." in run_cli(*command)
    assert "model.llm.layers.{2-65}.mlp.experts.w2_weight " in run_cli("inspect", tmp_path)


def test_qwen3_asr_quantization_plan_matches_manifest(run_cli, tmp_path):
    expected = read_manifest("qwen3-asr.quant-plan")
    tensors = {name: ("BF16", entry["shape"]) for name, entry in expected["tensors"].items()}
    norm_tensor = {"thinker.norm.weight": ("BF16", [512])}
    write_safetensors_header(tmp_path / "model.safetensors", tensors | norm_tensor)
    report = run_cli("quantize", tmp_path, "--plan", expected["plan"], "--dry-run", "--json")
    assert len(expected["tensors"]) == 312
    for name, entry in expected["tensors"].items():
        assert entry.items() <= report["manifest"][name].items()
    rule_summaries = report["summary"]["rule_summary"]
    tensor_counts = {name: summary["tensor_count"] for name, summary in rule_summaries.items()}
    audio_count = len([name for name in tensors if "audio_tower" in name])
    assert tensor_counts == {
        "audio": audio_count,
        "decoder": 310 - audio_count,
        "embed": 1,
        "lm_head": 1,
        "preserve": 1,
    }


def test_dflash_inspection_matches_manifest(run_cli, tmp_path):
    expected = read_manifest("north-mini-code-dflash.manifest")
    tensors = {entry["name"]: (entry["dtype"], entry["shape"]) for entry in expected["tensors"]}
    write_safetensors_header(tmp_path / "model.safetensors", tensors)
    report = run_cli("inspect", tmp_path / "model.safetensors", "--json")
    for key in (
        "tensor_count",
        "parameter_count",
        "parameters_by_dtype",
        "tensors",
        "largest_tensors",
    ):
        assert report[key] == expected[key]


def test_moondream_inspection_matches_gguf_dump(run_cli, tmp_path):
    expected = write_moondream_header(tmp_path / "model.gguf")
    report = run_cli("inspect", tmp_path / "model.gguf", "--json")
    for key in ("metadata", "num_params", "version"):
        assert report[key] == expected[key]
    assert report["tensor_count"] == 245
    assert report["size_bytes"] == 826_859_520
    # The dump lists each tensor with the size of the previous one.
    for previous_entry, entry, expected_entry in zip(
        report["tensors"], report["tensors"][1:], expected["tensors"], strict=False
    ):
        assert expected_entry.items() <= (entry | {"size": previous_entry["size"]}).items()
    assert "blk.{0-23}.attn_qkv.weight" in run_cli("inspect", tmp_path)
