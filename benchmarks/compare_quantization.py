"""Prints the size, KL divergence and speed of uniform and calibrated recipes, and of other files.

python -m benchmarks.compare_quantization SOURCE [OTHER ...]
"""

import argparse
from pydoc_data.topics import topics  # Python's language reference: prose that every machine has

import moejax
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.quant.recipe import Recipe
from moejax.tools.bench import benchmark_model
from moejax.tools.plan import plan_quantization
from moejax.tools.quality import ReferenceLogits, sample_text_windows
from moejax.tools.sensitivity import allocate_bits, measure_sensitivities
from moejax.utils.memory import count_bytes


def make_uniform_recipe(bits: int, head_bits: int | None = None) -> Recipe:
    head_scheme = f"W{head_bits or bits}/g32/sym"
    return Recipe.from_plan(f"decoder=W{bits}/g32/sym embed={head_scheme} lm_head={head_scheme}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("others", nargs="*", help="the same model, quantized by another tool")
    options = parser.parse_args()
    checkpoint = ModelCheckpoint(options.source)
    checkpoint.download_weights()
    original_model = moejax.load(options.source)
    calibration_windows, held_out_windows = sample_text_windows(
        "".join(topics.values()), read_tokenizer(checkpoint), 8192
    )
    reference = ReferenceLogits.from_model(original_model, held_out_windows)

    def print_row(name: str, model: moejax.LanguageModel) -> None:
        quality = reference.compare_model(model)
        speed = benchmark_model(model, prompt_tokens=512, max_tokens=64, batch_size=1)
        print(
            f"| {name} | {count_bytes(model) / 1e6:,.0f} | {quality['kl_divergence']:.4f} "
            f"| {quality['perplexity_after']:.2f} | {speed['prefill_tokens_per_second']:.0f} "
            f"| {speed['decode_tokens_per_second']:.0f} |",
            flush=True,
        )

    def print_recipe_row(name: str, recipe: Recipe) -> None:
        print_row(name, moejax.load(options.source, quantize=recipe))

    def count_output_bytes(recipe: Recipe) -> int:
        return plan_quantization(checkpoint, recipe)["summary"]["output_bytes"]

    smallest_recipe = make_uniform_recipe(2)
    rules = checkpoint.select_rules(smallest_recipe)
    sensitivities = measure_sensitivities(
        original_model, checkpoint, rules, calibration_windows[::4]
    )
    print("| Weights | MB | KL divergence | Perplexity | Prefill | Decode |")
    print_row("original", original_model)
    for bits in (8, 4, 3):
        print_recipe_row(f"{bits} bits", make_uniform_recipe(bits))
    print_recipe_row("4 bits, and 6 in the head", make_uniform_recipe(4, head_bits=6))
    for other_source in options.others:
        print_row(other_source, moejax.load(other_source))
    for bits in (4, 3):
        budget_bytes = count_output_bytes(make_uniform_recipe(bits))
        free_bytes = budget_bytes - count_output_bytes(smallest_recipe)
        recipe = allocate_bits(checkpoint, smallest_recipe, sensitivities, free_bytes)
        print_recipe_row(f"calibrated, in the size of {bits} bits", recipe)


if __name__ == "__main__":
    main()
