"""Quantizes a checkpoint with a recipe, and measures the effect on its predictions."""

from typing import Any

from moejax.checkpoint.reader import RECIPE_FILE
from moejax.errors import MoejaxError
from moejax.files.io import encode_json
from moejax.files.paths import Source
from moejax.loading.adapter import check_earlier_merges
from moejax.loading.load import LoadOptions, load_model
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.quant.recipe import Recipe
from moejax.saving.save import WRITABLE_FORMAT_NAMES
from moejax.tools.convert import convert_checkpoint, validate_destination
from moejax.tools.plan import plan_quantization
from moejax.tools.quality import ReferenceLogits, generate_windows, sample_text_windows
from moejax.tools.sensitivity import allocate_bits, measure_sensitivities
from moejax.utils.memory import check_free_memory, get_required_bytes


def quantize_checkpoint(
    checkpoint: ModelCheckpoint,
    recipe: Recipe,
    destination: Source,
    *,
    calibration_text: str | None,
    num_tokens: int,
    mesh: str | None,
    format: str | None,
    overwrite: bool,
    tokenizer: Source | None,
) -> dict[str, Any]:
    """Writes a quantized copy of `checkpoint`, and compares its predictions with the original's.

    Args:
        checkpoint: The source, opened with `recipe`.
        recipe: The quantization recipe.
        destination: The output directory or URL.
        calibration_text: Text for evaluation, and for allocating the unused part of the recipe's
            memory budget. Without it, the evaluation uses text that the original model generates.
        num_tokens: The number of tokens for calibration and for evaluation. 0 skips both.
        mesh: The mesh on which to run the models.
        format: The output format, or None for the source's if it is writable and else safetensors.
        overwrite: Whether to replace an existing checkpoint.
        tokenizer: A tokenizer to use and to write instead of the source's.

    Returns:
        The report that `moejax quantize --json` prints.
    """
    if format is None:
        source_format = str(checkpoint.reader.format)
        format = source_format if source_format in WRITABLE_FORMAT_NAMES else "safetensors"
    validate_destination(checkpoint, destination, format, overwrite=overwrite)
    unused_bytes = _get_unused_budget(checkpoint, recipe)
    checkpoint.download_weights()
    if checkpoint.is_supported and calibration_text is None:  # calibration may add bits
        check_earlier_merges(checkpoint, checkpoint.get_schemes(recipe), None)
    skip_reason = _get_skip_reason(checkpoint, mesh, num_tokens)
    if skip_reason and calibration_text is not None:
        raise MoejaxError(f"cannot calibrate: {skip_reason}")

    # The models under evaluation drop the same tensors as the recipe, and quantize nothing more.
    drop_prefixes = recipe.definition.get("drop_prefixes")
    drop_only_recipe = Recipe.from_dict({"rules": [], "drop_prefixes": drop_prefixes})
    load_options = LoadOptions(mesh=mesh)
    report: dict[str, Any] = {"unmeasured": skip_reason, "quality": None, "sensitivity": None}
    reference = None
    if not skip_reason:
        calibration_windows = None
        evaluation_windows = None
        if calibration_text is not None:
            calibration_windows, evaluation_windows = sample_text_windows(
                calibration_text, read_tokenizer(checkpoint, tokenizer), num_tokens
            )
        model = load_model(checkpoint.with_recipe(drop_only_recipe), load_options)
        if evaluation_windows is None:
            evaluation_windows = generate_windows(model, num_tokens)
        reference = ReferenceLogits.from_model(model, evaluation_windows)
        if calibration_windows is not None and unused_bytes is not None:
            rules = checkpoint.select_rules(recipe)
            sensitivities = measure_sensitivities(model, checkpoint, rules, calibration_windows)
            recipe = allocate_bits(checkpoint, recipe, sensitivities, unused_bytes)
            report["sensitivity"] = sensitivities
        del model  # only one model is in memory at a time

    report |= plan_quantization(checkpoint, recipe)
    report |= convert_checkpoint(
        checkpoint.with_recipe(recipe),
        destination,
        format=format,
        overwrite=overwrite,
        tokenizer=tokenizer,
        extra_files={RECIPE_FILE: encode_json(recipe.definition)},
    )
    if reference:
        model = load_model(ModelCheckpoint(destination, quantize=drop_only_recipe), load_options)
        text_source = "sampled" if calibration_text is None else "held out of the calibration text"
        report["quality"] = reference.compare_model(model) | {"text": text_source}
    return report


def _get_unused_budget(checkpoint: ModelCheckpoint, recipe: Recipe) -> int | None:
    """Returns the bytes of the recipe's budget that its rules leave, or None if it has none."""
    output_bytes = plan_quantization(checkpoint, recipe)["summary"]["output_bytes"]
    if recipe.max_weight_bytes is None:
        return None
    if output_bytes > recipe.max_weight_bytes:
        raise MoejaxError(
            f"the quantized weights need {output_bytes:,} bytes, but the budget minus its reserve "
            f"is {recipe.max_weight_bytes:,}: use fewer bits"
        )
    return recipe.max_weight_bytes - output_bytes


def _get_skip_reason(checkpoint: ModelCheckpoint, mesh: str | None, num_tokens: int) -> str | None:
    """Returns why the original model will not be evaluated, or None if it will."""
    if not num_tokens:
        return "--tokens is 0"
    if not checkpoint.is_supported:
        return f"moejax cannot run the family {checkpoint.hf_config.get('model_type')!r}"
    model = checkpoint.build_abstract_model(dtype=None, quantize=None, mesh=mesh)
    try:
        check_free_memory("the original model", get_required_bytes(model), model.mesh)
    except MoejaxError as error:
        return str(error)
    return None
