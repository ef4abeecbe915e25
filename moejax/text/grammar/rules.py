"""Builds the rules of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from moejax.text.conversation import Schema, Tool, serialize_json, validate_schema
from moejax.text.grammar.bounds import narrow_bounds
from moejax.text.grammar.validation import validate_grammar

ANY_TEXT = "/(?s:.*)/"
_OPTIONS_KEY = "x-guidance"  # holds llguidance's options within a schema
# If whitespace is unconstrained, a model may generate nothing else until it reaches max_tokens.
_DEFAULT_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def make_lenient_schema(schema: Schema) -> Schema:
    """Returns a copy of `schema` whose unenforceable keywords are ignored instead of rejected."""
    return {**schema, _OPTIONS_KEY: {"lenient": True, "coerce_one_of": True}}


def remove_grammar_options(schema: Schema) -> Schema:
    """Returns a copy of `schema` without llguidance's options, to be shown to the model."""
    return {keyword: value for keyword, value in schema.items() if keyword != _OPTIONS_KEY}


def build_json_rule(schema: Any, description: str = "the JSON schema") -> str:
    """Returns the expression for JSON that matches `schema`, which `description` names in errors.

    Raises:
        MoejaxError: If the schema is invalid, cannot be enforced, or exceeds a resource limit.
    """
    schema = narrow_bounds(validate_schema(schema))
    schema_options = schema.get(_OPTIONS_KEY)
    options = _DEFAULT_OPTIONS | (schema_options if isinstance(schema_options, dict) else {})
    rule = f"%json {serialize_json({**schema, _OPTIONS_KEY: options}, description)}"
    validate_grammar(f"start: {rule}", description)
    return rule


def build_tool_json_rule(tool: Tool, schema: Schema) -> str:
    """Returns the expression for `schema`, which is lenient unless its `tool` is strict."""
    schema = schema if tool.get("strict") else make_lenient_schema(schema)
    return build_json_rule(schema, f"the schema of {tool['name']}")


def build_arguments_rule(tool: Tool) -> str:
    """Returns the expression for the JSON object of `tool`'s arguments."""
    parameters = tool.get("parameters") or _NO_PARAMETERS
    return build_tool_json_rule(tool, {"type": "object", **parameters})


def build_literal(text_or_token_id: str | int) -> str:
    """Returns the expression that matches exactly a text, or one token."""
    if isinstance(text_or_token_id, str):
        return json.dumps(text_or_token_id)
    return f"<[{text_or_token_id}]>"


def format_grammar(rules: Mapping[str, str]) -> str:
    """Returns the grammar that consists of `rules`, which maps names to expressions."""
    return "\n".join(f"{name}: {expression}" for name, expression in rules.items())
