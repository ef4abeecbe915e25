"""The argument parser."""

import pytest

from moejax.cli.arguments import build_parser
from tests.support.helpers import run_python


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("generate M Hi --adapter a --adapter b", "--adapter takes one value, and was given two"),
        ("chat M --temperature 0 --temp=1", "--temperature takes one value"),
        ("serve M --port 1 --port 8000", "was given two: 1 and 8000"),
        ("serve M --api-key secret --api-key other", "was given two (see"),
        ("convert M OUT --adapter a --adapter b", "was given two: a and b"),
        ("quantize M --plan a --plan b", "--plan takes one value"),
        ("finetune M D OUT --steps 1 --steps 2", "--steps takes one value"),
        ("finetune M D OUT --remat --no-remat", "--remat and --no-remat contradict each other"),
        ("check --mesh data=1 --mesh data=2", "--mesh takes one value"),
        ("bench M --no-distributed --host-timeout 5", "--host-timeout has no effect with --no-d"),
        ("inspect M --against N --context 9", "--context has no effect with --against"),
        ("generate M Hi --json-schema s --ignore-eos", "--ignore-eos has no effect with --json-s"),
        ("quantize M --plan a --dry-run --calibration t", "--calibration has no effect with"),
    ],
)
def test_parser_rejects_options_that_would_be_ignored(command, expected_message, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(command.split())
    assert expected_message in capsys.readouterr().err


def test_parser_accepts_equal_values_and_repeatable_options():
    parser = build_parser()
    for adapter in "ab":
        arguments = ["--adapter", adapter, "--adapter", adapter, "--stop=x", "--stop=y"]
        options = parser.parse_args(["generate", "M", "Hi", *arguments])
        assert (options.adapter, options.stop, options.ignore_eos) == (adapter, ["x", "y"], False)


def test_help_imports_no_numerical_library():
    import_log = run_python("-X", "importtime", "-m", "moejax", "generate", "--help").stderr
    assert "moejax.cli" in import_log
    assert "numpy" not in import_log
