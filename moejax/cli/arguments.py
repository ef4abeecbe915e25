"""The options of every command. This module imports only the standard library."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

type _Subparsers = argparse._SubParsersAction

_MESH_HELP = "the device mesh, such as expert=4,tensor=2 (default: a mesh of all devices)"
_QUANTIZE_HELP = "mxfp4, a plan such as decoder=W4/g64/asym, or a recipe's .json file"
_TOKENIZER_HELP = "a tokenizer.json, or a directory or Hub id that has one"
_DESTINATION_HELP = "the output directory, or a gs:// or s3:// URL"
_FORMATS = ["tensorstore", "orbax", "safetensors"]
# The options that have no effect when the option in the key is given.
_IGNORED_WITH = {
    "--against": (
        *("--mesh", "--dtype", "--kernels"),
        *("--devices", "--device-memory", "--batch-size", "--context"),
    ),
    "--dry-run": ("--calibration",),
    "--json-schema": ("--ignore-eos",),
    "--no-distributed": ("--host-timeout",),
}


class _StrictParser(argparse.ArgumentParser):
    """A parser that rejects a command line in which one option would silently override another."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register("action", None, _StoreOnce)
        # The option string and the value that first set each dest.
        self._seen_options: dict[str, tuple[str, Any]] = {}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"moejax: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._seen_options = {}
        parsed = super().parse_known_args(args, namespace)
        self._reject_ignored_options()
        return parsed

    def record_option(self, dest: str, option: str, value: Any) -> None:
        """Records that `option` sets `dest` to `value`, and rejects a second, different value."""
        first_option, first_value = self._seen_options.setdefault(dest, (option, value))
        if first_value is value or first_value == value:
            return
        if first_option != option:
            self.error(f"{first_option} and {option} contradict each other")
        values = "" if dest == "api_key" else f": {first_value} and {value}"
        self.error(f"{option} takes one value, and was given two{values}")

    def _reject_ignored_options(self) -> None:
        option_strings = {option for option, _ in self._seen_options.values()}
        for option, ignored_options in _IGNORED_WITH.items():
            conflicts = option_strings.intersection(ignored_options)
            if option in option_strings and conflicts:
                self.error(f"{min(conflicts)} has no effect with {option}")


class _StoreOnce(argparse.Action):
    """Stores an option's value, or True for a flag that has `nargs=0`."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        value = True if self.nargs == 0 else values
        if option_string:
            parser.record_option(self.dest, option_string, value)
        setattr(namespace, self.dest, value)


class _BooleanOnce(argparse.BooleanOptionalAction):
    """Stores True for `--name` and False for `--no-name`."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        super().__call__(parser, namespace, values, option_string)
        parser.record_option(self.dest, option_string, getattr(namespace, self.dest))


def build_parser() -> argparse.ArgumentParser:
    parser = _StrictParser(prog="moejax", description="Mixture-of-experts language models in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_generate_command(commands)
    _add_chat_command(commands)
    _add_serve_command(commands)
    _add_bench_command(commands)
    _add_inspect_command(commands)
    _add_convert_command(commands)
    _add_quantize_command(commands)
    _add_finetune_command(commands)
    _add_check_command(commands)
    return parser


def select_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the values of the options in `names`, as keyword arguments."""
    return {name: getattr(options, name) for name in names}


def _add_generate_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(
        commands, "generate", "Generate a completion for a prompt, or for a file of prompts."
    )
    _add_load_options(command)
    add = command.add_argument
    add("prompt", nargs="?", help="the prompt's text; - reads standard input")
    for modality in ("image", "audio"):
        add(
            f"--{modality}",
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help=f"an {modality} file to include in the prompt; may be repeated",
        )
    add(
        "--input",
        type=Path,
        help='a JSON Lines file of records with "prompt" or "messages", and optional settings',
    )
    add("--output", type=Path, help="the file for the results of --input; a second run resumes it")
    add("--raw", action="store_true", help="complete the text without applying a chat template")
    _add_engine_options(command)
    _add_sampling_options(command, max_tokens=1024)
    add("--ignore-eos", nargs=0, default=False, help="continue past the model's stop tokens")
    add(
        "--batch-size",
        type=_parse_positive_int,
        help="maximum number of concurrent sequences (default 16 on a CPU, 256 on an accelerator)",
    )
    add("--json", action="store_true", help="print the result as one JSON object")
    _add_distributed_options(command)


def _add_chat_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(commands, "chat", "Chat with a model interactively.")
    _add_load_options(command)
    _add_engine_options(command)
    _add_sampling_options(command, max_tokens=8192)


def _add_serve_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(commands, "serve", "Run an OpenAI-compatible HTTP server.")
    _add_load_options(command)
    _add_engine_options(command)
    add = command.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    add(
        "--port",
        type=_parse_non_negative_int,
        default=8000,
        help="the port to listen on; 0 selects a free port (default 8000)",
    )
    add("--api-key", help="the bearer token that clients must send (default MOEJAX_API_KEY)")
    add("--name", help="the model name that the API reports (default SOURCE)")
    add(
        "--no-warm-up",
        dest="warm_up",
        action="store_false",
        help="compile each step on first use instead of at startup",
    )

    add = command.add_argument_group("limits").add_argument
    add(
        "--batch-size",
        type=_parse_positive_int,
        help="maximum number of concurrent sequences (default 16 on a CPU, 256 on an accelerator)",
    )
    add(
        "--cache-tokens",
        type=_parse_positive_int,
        help="capacity of the KV cache, in tokens (default: sized from free memory)",
    )
    add(
        "--queue",
        type=_parse_non_negative_int,
        default=256,
        help="maximum number of queued sequences (default 256)",
    )
    add(
        "--context",
        type=_parse_positive_int,
        help="maximum context length, prompt and completion (default: the longest that fits)",
    )
    add(
        "--max-tokens",
        type=_parse_positive_int,
        help="maximum tokens in a completion (default: limited only by --context)",
    )
    add(
        "--max-body",
        type=_parse_byte_size,
        default="2MB",
        metavar="SIZE",
        help="maximum size of a request body (default 2MB)",
    )
    add(
        "--max-response-memory",
        type=_parse_byte_size,
        default="2GB",
        metavar="SIZE",
        help="memory limit for responses in progress, including logprobs (default 2GB)",
    )


def _add_bench_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(commands, "bench", "Benchmark loading, prefill and decode.")
    _add_load_options(command)
    add = command.add_argument
    add("--prompt-tokens", type=_parse_positive_int, default=512, help="per prompt (default 512)")
    add(
        "--max-tokens",
        type=_parse_positive_int,
        default=64,
        help="tokens to generate per prompt (default 64)",
    )
    add("--batch-size", type=_parse_positive_int, default=1, help="number of prompts (default 1)")
    add("--write-random", action="store_true", help="first write a random checkpoint to SOURCE")
    add(
        "--like",
        metavar="SOURCE",
        help="the checkpoint whose config --write-random uses (default gpt-oss-20b)",
    )
    add("--json", action="store_true", help="print the results as one JSON object")
    _add_distributed_options(command)


def _add_inspect_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(
        commands, "inspect", "List a checkpoint's tensors, and estimate the memory per device."
    )
    _add_load_options(command, with_adapter=False)
    add = command.add_argument
    add("--against", metavar="OTHER", help="list the differences from this checkpoint instead")
    add("--values", action="store_true", help="with --against, also read and compare the values")
    add("--devices", type=_parse_positive_int, metavar="N", help="use the default N-device mesh")
    add(
        "--device-memory",
        type=_parse_byte_size,
        metavar="SIZE",
        help="memory per device, such as 16GiB (default: the free memory of the local devices)",
    )
    add(
        "--batch-size",
        type=_parse_positive_int,
        default=1,
        help="number of concurrent sequences (default 1)",
    )
    add(
        "--context",
        type=_parse_positive_int,
        help="context length of each sequence, prompt and completion (default 4096)",
    )
    add("--json", action="store_true", help="print the report, in bytes, as one JSON object")


def _add_convert_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(commands, "convert", "Write a checkpoint in another format.")
    add = command.add_argument
    add("destination", help=_DESTINATION_HELP)
    add(
        "--format",
        choices=_FORMATS,
        default="tensorstore",
        help="the output format (default tensorstore)",
    )
    add(
        "--dtype",
        choices=["bfloat16", "float32"],
        help="the dtype of unquantized weights (default: unchanged)",
    )
    add("--quantize", help=_QUANTIZE_HELP)
    add("--adapter", help="a LoRA adapter to merge into the weights")
    add("--expand", action="store_true", help="dequantize quantized weights")
    _add_output_options(command)


def _add_quantize_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(
        commands, "quantize", "Quantize a checkpoint, and measure the quantization error."
    )
    add = command.add_argument
    add("destination", nargs="?", help=_DESTINATION_HELP)
    recipe_group = command.add_mutually_exclusive_group(required=True)
    recipe_group.add_argument("--recipe", type=Path, metavar="FILE", help="a recipe's JSON file")
    recipe_group.add_argument("--plan", help='such as "decoder=W4/g64/asym lm_head=W8/g64/asym"')
    add("--dry-run", nargs=0, default=False, help="print the plan, reading only the headers")
    add(
        "--budget",
        type=_parse_byte_size,
        metavar="SIZE",
        help="the memory budget, such as 12GB; overrides the recipe's",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="calibration text, for allocating the unused budget to the most sensitive weights",
    )
    add(
        "--tokens",
        type=_parse_non_negative_int,
        default=2048,
        help="number of tokens to evaluate on; 0 skips evaluation (default 2048)",
    )
    add("--mesh", help=_MESH_HELP)
    add(
        "--format",
        choices=_FORMATS,
        help="the output format (default: the source's, or safetensors for a GGUF source)",
    )
    _add_output_options(command)


def _add_finetune_command(commands: _Subparsers) -> None:
    command = _add_checkpoint_command(commands, "finetune", "Train a LoRA adapter or a full model.")
    _add_load_options(command)
    add = command.add_argument
    add("data", help='a JSON Lines file of records with "messages" or "text"')
    add("destination", help=_DESTINATION_HELP)
    add(
        "--held-out",
        metavar="FILE|FRACTION",
        help="the validation set: a file, or a fraction of the data (default 0.05)",
    )
    add("--tokenizer", help=_TOKENIZER_HELP)
    add(
        "--checkpoints",
        metavar="DIRECTORY",
        help="the training checkpoints, for resuming (default DESTINATION.unfinished)",
    )
    add("--overwrite", action="store_true", help="replace an existing result")
    add("--json", action="store_true", help="print the losses as one JSON object")

    add = command.add_argument_group("trainable parameters").add_argument
    add(
        "--targets",
        help="the LoRA targets, from attention, router, experts and mlp "
        "(default attention,experts, or attention,mlp for a dense model)",
    )
    add("--rank", type=_parse_positive_int, help="the LoRA rank (default 8)")
    add("--alpha", type=float, help="the LoRA scale is alpha / rank (default twice the rank)")
    add("--full", action="store_true", help="train all weights instead of an adapter")

    add = command.add_argument_group("training").add_argument
    duration_group = command.add_mutually_exclusive_group()
    duration_group.add_argument("--epochs", type=float, help="passes over the data (default 1)")
    duration_group.add_argument(
        "--steps", type=_parse_positive_int, help="number of optimizer steps, instead of --epochs"
    )
    add("--batch-size", type=_parse_positive_int, help="rows per step (default 8)")
    add(
        "--length",
        type=_parse_positive_int,
        help="sequence length of a row (default 512, or enough for the longest conversation)",
    )
    add("--no-pack", dest="pack", action="store_false", help="disable sequence packing")
    add("--optimizer", default="adamw", help="the name of an optax optimizer (default adamw)")
    add(
        "--learning-rate",
        type=float,
        help="the peak learning rate (default 3e-4, or 1e-5 with --full)",
    )
    add("--balance", type=float, help="the coefficient of the load-balancing loss (default 0)")
    add(
        "--accumulate",
        type=_parse_positive_int,
        help="microbatches per step, for gradient accumulation (default 1)",
    )
    add("--remat", action=_BooleanOnce, help="rematerialize activations, to save memory")
    add("--every", type=_parse_positive_int, help="steps between evaluations and checkpoints")
    add(
        "--seed",
        type=_parse_non_negative_int,
        help="the seed for adapter initialization and data shuffling (default 0)",
    )
    _add_distributed_options(command)


def _add_check_command(commands: _Subparsers) -> None:
    summary = "Check every kernel on the local devices, then benchmark a random gpt-oss-20b."
    command = commands.add_parser("check", help=summary, description=summary)
    add = command.add_argument
    add("--like", metavar="SOURCE", help="take the model's dimensions from this checkpoint")
    add("--mesh", help=_MESH_HELP)
    add("--json", action="store_true", help="print the results as one JSON object")
    _add_distributed_options(command)


def _add_checkpoint_command(
    commands: _Subparsers, name: str, summary: str
) -> argparse.ArgumentParser:
    """Adds a command whose first argument is a checkpoint, and returns its parser."""
    command = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("source", help="a directory, a file, a gs:// or s3:// URL, or a Hub id")
    command.add_argument("--config", help="a config.json, or a checkpoint whose config to use")
    return command


def _add_load_options(command: argparse.ArgumentParser, *, with_adapter: bool = True) -> None:
    add = command.add_argument_group("loading").add_argument
    add("--mesh", help=_MESH_HELP)
    add("--dtype", help="bfloat16 or float32 (default: the checkpoint's)")
    add("--quantize", help=_QUANTIZE_HELP)
    if with_adapter:
        add("--adapter", help="a LoRA adapter's directory, URL or Hub id")
    add(
        "--kernels",
        choices=["auto", "portable", "cpu", "gpu", "tpu"],
        default="auto",
        help="the kernel backend; portable is the XLA fallback, and tpu opts in to moejax's "
        "TPU kernels (run moejax check first)",
    )


def _add_engine_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--tokenizer", help=_TOKENIZER_HELP)
    add(
        "--draft",
        metavar="lookup|mtp|SOURCE",
        help="speculative decoding by n-gram lookup, the model's multi-token-prediction layers, "
        "or a DFlash draft model",
    )


def _add_sampling_options(command: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add = command.add_argument
    add("--system", help="the system prompt")
    add(
        "--reasoning-effort",
        choices=["none", "low", "medium", "high"],
        help="the reasoning effort (default medium)",
    )
    add("--json-schema", type=Path, metavar="FILE", help="constrain the output to this JSON schema")
    add(
        "--max-tokens",
        type=_parse_positive_int,
        default=max_tokens,
        help="maximum number of tokens to generate (default %(default)s)",
    )
    add("--temperature", type=float, help="the sampling temperature (default 0, which is greedy)")
    add("--top-k", type=int, help="sample from the k most probable tokens")
    add("--top-p", type=float, default=1.0, help="the cumulative probability for nucleus sampling")
    add("--seed", type=int, help="the random seed, which makes sampling reproducible")
    add("--stop", action="append", default=[], help="a stop string; may be repeated")


def _add_output_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--tokenizer", help="a tokenizer to write instead of the source's")
    add("--overwrite", action="store_true", help="replace an existing checkpoint")
    add("--json", action="store_true", help="print the result as one JSON object")


def _add_distributed_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("multi-host (run the same command on each host)").add_argument
    add(
        "--distributed",
        action=_BooleanOnce,
        help="initialize jax.distributed (default: only if the environment indicates a cluster)",
    )
    add("--coordinator", type=_parse_address, metavar="HOST:PORT", help="the address of process 0")
    add("--processes", type=_parse_positive_int, metavar="N", help="the number of processes")
    add("--process-id", type=int, metavar="I", help="the index of this process, from 0")
    add(
        "--host-timeout",
        type=_parse_positive_int,
        default=120,
        metavar="SECONDS",
        help="the timeout for a process that is late or unresponsive (default 120)",
    )


def _parse_address(text: str) -> str:
    if not re.fullmatch(r".+:[0-9]{1,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address such as 10.0.0.2:8476")
    return text


def _parse_byte_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(I?)B", text.strip().upper())
    if match:
        number, prefix, binary_marker = match.groups()
        base = 1024 if binary_marker else 1000
        byte_count = round(float(number) * base ** " KMGT".index(prefix or " "))
        if byte_count:
            return byte_count
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 16GB or 16GiB")


def _parse_non_negative_int(text: str) -> int:
    return _parse_integer(text, minimum=0)


def _parse_positive_int(text: str) -> int:
    return _parse_integer(text, minimum=1)


def _parse_integer(text: str, *, minimum: int) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {minimum}")
    return int(text)
