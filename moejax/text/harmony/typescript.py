"""Formats tool definitions as the TypeScript declarations that gpt-oss was trained on.

The layout, including its irregularities, is the one that the openai-harmony library produces.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from moejax.text.conversation import Tool
from moejax.text.json_schema import get_array_keyword, get_properties, get_schema_keyword

_SCALAR_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}
# Strings are matched too, so that their contents are not mistaken for numbers.
_STRING_OR_EXPONENTIAL = re.compile(
    r'"(?:[^"\\]|\\.)*"|(?P<mantissa>[0-9][0-9.]*)e(?P<exponent>[-+][0-9]+)'
)


def format_namespace(tools: Sequence[Tool]) -> str:
    """Returns the namespace `functions`, with a declaration for each of `tools`."""
    lines = ["namespace functions {", ""]
    for tool in tools:
        if description := tool.get("description"):
            description = description.replace("\r\n", "\n").removesuffix("\n")
            lines += [f"// {line}" for line in description.split("\n")]
        argument = f"_: {_format_type(tool['parameters'], '')}" if "parameters" in tool else ""
        lines += [f"type {tool['name']} = ({argument}) => any;", ""]
    return "\n".join([*lines, "} // namespace functions"])


def _format_type(schema: Any, indent: str) -> str:
    variants = get_schema_keyword(schema, "oneOf", list)
    if variants is not None:
        return "".join(
            f"\n{indent} | {_format_nullable_type(variant, indent + '   ')}"
            + _format_trailing_comment(
                _get_description(variant), _format_default(variant, quote_enum=True)
            )
            for variant in variants
        )
    if type_names := _get_string_values(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in type_names)
    type_name = get_schema_keyword(schema, "type", str) or ""
    if type_name == "object":
        required = set(_get_string_values(schema, "required"))
        properties = (
            _format_property(name if name in required else f"{name}?", subschema, indent)
            for name, subschema in get_properties(schema).items()
        )
        heading = _format_comment_lines(indent, _get_description(schema))
        return f"{heading}{{\n{''.join(properties)}{indent}}}"
    if type_name == "array":
        return f"{_format_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if type_name == "string" and (enum_values := _get_string_values(schema, "enum")):
        return " | ".join(f'"{value}"' for value in enum_values)
    return _SCALAR_TYPES.get(type_name, "any")


def _format_property(name: str, schema: Any, indent: str) -> str:
    title = get_schema_keyword(schema, "title", str)
    description = _get_description(schema)
    default = _format_default(schema)
    heading = "" if title is None else f"{_format_comment_lines(indent, title)}{indent}//\n"
    examples = []
    if get_array_keyword(schema, "examples"):
        examples = [
            "Examples:",
            *(f'- "{text}"' for text in _get_string_values(schema, "examples")),
        ]

    variants = get_schema_keyword(schema, "oneOf", list)
    if variants is None:
        heading += _format_comment_lines(indent, description, *examples)
        type_text = _format_nullable_type(schema, indent + "    ")
        return f"{heading}{indent}{name}: {type_text},{_format_trailing_comment(default)}\n"

    variant_descriptions = [_get_description(variant) for variant in variants]
    heading_description = None if variant_descriptions[:1] == [description] else description
    heading += _format_comment_lines(indent, *examples, heading_description, default)
    lines = [f"{heading}{indent}{name}:"]
    for index, variant in enumerate(variants):
        comment = variant_descriptions[index]
        if comment == description or (index == 0 and heading_description is not None):
            comment = None
        type_text = _format_nullable_type(variant, indent + "   ")
        trailing_comment = _format_trailing_comment(comment, _format_default(variant))
        lines.append(f"{indent} | {type_text}{trailing_comment}")
    return "\n".join([*lines, f"{indent},\n"])


def _format_nullable_type(schema: Any, indent: str) -> str:
    text = _format_type(schema, indent)
    is_nullable = get_schema_keyword(schema, "nullable", bool)
    return f"{text} | null" if is_nullable and "null" not in text else text


def _format_default(schema: Any, *, quote_enum: bool = False) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value = schema["default"]
    is_enum = bool(get_array_keyword(schema, "enum"))
    if not isinstance(value, str) or (is_enum and quote_enum):
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return f"default: {_STRING_OR_EXPONENTIAL.sub(_format_exponential, text)}"
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _format_exponential(match: re.Match[str]) -> str:
    """Rewrites a float in Python's exponent notation as the library's Rust code prints it."""
    mantissa = match["mantissa"]
    if mantissa is None:
        return match[0]
    exponent = int(match["exponent"])
    return f"0.0000{mantissa.replace('.', '')}" if exponent == -5 else f"{mantissa}e{exponent}"


def _format_comment_lines(indent: str, *comments: str | None) -> str:
    return "".join(f"{indent}// {comment}\n" for comment in comments if comment is not None)


def _format_trailing_comment(*comments: str | None) -> str:
    texts = [comment for comment in comments if comment is not None]
    return f" // {' '.join(texts)}" if texts else ""


def _get_description(schema: Any) -> str | None:
    return get_schema_keyword(schema, "description", str)


def _get_string_values(schema: Any, keyword: str) -> list[str]:
    return [value for value in get_array_keyword(schema, keyword) if isinstance(value, str)]
