"""Schemas that would crash or exhaust llguidance, and numeric bounds that it cannot represent."""

import json

import jsonschema
import pytest

from moejax import MoejaxError
from moejax.cli.main import main
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from moejax.text.grammar.constraint import Constraint
from moejax.text.grammar.rules import build_arguments_rule, build_json_rule, make_lenient_schema
from tests.support.chat_cases import build_reference_chain
from tests.support.helpers import ROOT

SOURCE = ROOT / "checkpoints/tiny-gpt-oss"


def nest_schema_twice(reference):
    inlined = {"type": "object"} | reference
    return {"type": "object", "properties": {"left": inlined, "right": inlined}}


@pytest.fixture(scope="module")
def tokenizer():
    return read_tokenizer(ModelCheckpoint(SOURCE))


def build_constraint(tokenizer, rule):
    stop_tokens = tokenizer.chat_format.stop_tokens
    return Constraint.from_grammar(f"start: {rule}", tokenizer.vocabulary, 2048, stop_tokens)


def is_text_accepted(tokenizer, constraint, value):
    tokens = [*tokenizer.encode(json.dumps(value)), min(tokenizer.chat_format.stop_tokens)]
    constraint = constraint.copy()
    for token in tokens:
        if not constraint.compute_bitmasks(())[0, token // 8] >> token % 8 & 1:
            return False
        constraint.accept_token(token)
    return True


REJECTED_SCHEMAS = {
    "properties": (build_reference_chain(1500), "too deep"),
    "anyOf": (
        build_reference_chain(3000, lambda ref: {"anyOf": [ref, {"type": "null"}]}),
        "too deep",
    ),
    "allOf": (build_reference_chain(3000, lambda ref: {"allOf": [ref]}), "too deep"),
    "items": (build_reference_chain(3000, lambda ref: {"type": "array", "items": ref}), "too deep"),
    "anchor": (
        build_reference_chain(1500, prefix="#", build_identifier=lambda name: {"$anchor": name}),
        "too deep",
    ),
    "id": (
        build_reference_chain(
            1500, prefix="urn:", build_identifier=lambda name: {"$id": f"urn:{name}"}
        ),
        "too deep",
    ),
    "exponential": (build_reference_chain(40, nest_schema_twice), "128 MiB of memory"),
    "repetition": ({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "128 MiB of memory"),
    "nested pattern": ({"pattern": "(" * 50_000 + ")" * 50_000}, "regex parse error"),
    "inexact integer": ({"enum": [1, 2**60 + 1]}, "enum has the integer 1152921504606846977"),
    "unreachable bound": ({"type": "integer", "minimum": 2**63 + 5}, "cannot be enforced"),
}


@pytest.mark.parametrize(("schema", "message"), REJECTED_SCHEMAS.values(), ids=REJECTED_SCHEMAS)
def test_build_json_rule_rejects_schema_and_compiles_the_next(schema, message, request):
    with pytest.raises(MoejaxError, match=message):
        build_json_rule(make_lenient_schema(schema))
    assert request.node.callspec.id in build_json_rule({"const": request.node.callspec.id})


def test_tool_schema_is_rejected_by_name():
    with pytest.raises(MoejaxError, match="the schema of lookup cannot be used: it is too deep"):
        build_arguments_rule({"name": "lookup", "parameters": build_reference_chain(1500)})


def test_json_schema_option_is_rejected_before_loading(tmp_path, capsys):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(build_reference_chain(1500)))
    assert main(["generate", str(SOURCE), "Hi", "--json-schema", str(path)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "schema.json cannot be used: it is too deep" in line


def test_recursive_schema_and_long_chain_are_enforced(tokenizer):
    tree = {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}}
    constraint = build_constraint(tokenizer, build_json_rule(tree))
    assert is_text_accepted(tokenizer, constraint, [1, [[2], []]])
    assert not is_text_accepted(tokenizer, constraint, [1, [["2"]]])
    constraint = build_constraint(tokenizer, build_json_rule(build_reference_chain(100)))
    assert is_text_accepted(tokenizer, constraint, {"next": {"next": {}}})
    assert not is_text_accepted(tokenizer, constraint, {"next": {"next": 1}})


@pytest.mark.parametrize("json_type", ["integer", "number", ["integer", "null"]])
@pytest.mark.parametrize(
    ("bounds", "valid_value"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, -(2**63) + 2048),
        ({"minimum": 0, "maximum": 2**64 - 1}, 2**63 - 2048),
        ({"exclusiveMinimum": -(2**60), "exclusiveMaximum": 2**60}, 2**60 - 1024),
        ({"minimum": -(2**60) - 129, "maximum": 2**60 + 129}, 2**60 - 1024),
        ({"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -7),
        ({"minimum": 1_700_000_000_000_000_001}, 1_800_000_000_000_000_000),
    ],
)
def test_large_bounds_allow_no_value_outside_them(tokenizer, json_type, bounds, valid_value):
    schema = {"properties": {"maximum": {"type": json_type} | bounds}}
    constraint = build_constraint(tokenizer, build_json_rule(schema))
    assert is_text_accepted(tokenizer, constraint, {"maximum": valid_value})
    values = [int(bound) + offset for bound in bounds.values() for offset in (-100, -1, 0, 1, 100)]
    validator = jsonschema.Draft202012Validator(schema)
    invalid = [value for value in values if not validator.is_valid({"maximum": value})]
    assert invalid
    assert not any(is_text_accepted(tokenizer, constraint, {"maximum": value}) for value in invalid)


def test_huge_maximum_counts_are_accepted(tokenizer):
    schema = {"type": "array", "maxItems": 2**63 - 1, "items": {"maxLength": 2**63 - 1}}
    assert is_text_accepted(tokenizer, build_constraint(tokenizer, build_json_rule(schema)), ["ab"])
