"""Distinguishes the nulls in a conversation from those that a table's export adds.

The `datasets` library gives all objects in a column the same keys, and stores null for those that
an object lacks. A null can also be data: `{"assignee": null}` in a tool call clears a field.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_VALUE_KEYWORDS = ("default", "const", "enum", "examples")  # they contain JSON values, not schemas
_NULLABLE_KEYWORDS = ("default", "const")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def remove_null_padding(messages: Sequence[Any], tools: Any) -> tuple[list[Any], Any]:
    """Returns `messages` and `tools` without padding. Invalid values are returned unchanged."""
    is_padded = _has_padded_messages(messages)
    schemas = {}
    if isinstance(tools, list | tuple):
        parameters = [_get_function(tool).get("parameters") for tool in tools]
        # A null that no JSON schema can contain shows that the others may be padding too.
        has_padded_schemas = is_padded or any(
            _remove_schema_padding(schema, is_padded=False) != schema for schema in parameters
        )
        parameters = [
            _remove_schema_padding(schema, is_padded=has_padded_schemas) for schema in parameters
        ]
        tools = [
            _replace_field(tool, "parameters", schema)
            for tool, schema in zip(tools, parameters, strict=True)
        ]
        names = (str(_get_function(tool).get("name")) for tool in tools)
        schemas = dict(zip(names, parameters, strict=True))
    if is_padded:
        messages = [_remove_message_padding(message, schemas) for message in messages]
    return list(messages), tools


def _has_padded_messages(messages: Sequence[Any]) -> bool:
    """Returns whether all messages have the same keys, and all calls the same argument names.

    Only an assistant can call tools, so `tool_calls` in every message is the work of an export.
    """
    if not all(isinstance(message, Mapping) and "tool_calls" in message for message in messages):
        return False
    calls = [call for message in messages for call in _get_calls(message)]
    arguments = [_get_function(call).get("arguments") for call in calls]
    return _have_same_keys(messages) and _have_same_keys(arguments)


def _have_same_keys(values: Sequence[Any]) -> bool:
    return len({frozenset(value) for value in values if isinstance(value, Mapping)}) <= 1


def _remove_message_padding(
    message: Mapping[str, Any], schemas: Mapping[str, Any]
) -> Mapping[str, Any]:
    calls = []
    for call in _get_calls(message):
        function = _get_function(call)
        schema = schemas.get(str(function.get("name")))
        arguments = _remove_value_padding(function.get("arguments"), schema, schema)
        calls.append(_replace_field(call, "arguments", arguments))
    return {**message, "tool_calls": calls} if calls else message


def _remove_value_padding(value: Any, schema: Any, root: Any) -> Any:
    """Removes each null member of `value` that `schema`, a part of `root`, does not allow."""
    alternatives = _list_schema_alternatives(schema, root)
    if isinstance(value, list):
        item_schema = {"anyOf": [alternative.get("items") for alternative in alternatives]}
        return [_remove_value_padding(item, item_schema, root) for item in value]
    if not isinstance(value, Mapping):
        return value
    declarations = [alternative.get("properties") for alternative in alternatives]
    members = {}
    for key, member in value.items():
        schemas = [
            properties[key]
            for properties in declarations
            if isinstance(properties, Mapping) and key in properties
        ]
        if member is not None or any(_allows_null(declared, root) for declared in schemas):
            members[key] = _remove_value_padding(member, {"anyOf": schemas}, root)
    return members


def _list_schema_alternatives(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """Returns `schema` and the schemas that it combines or refers to, each once."""
    alternatives = {}
    pending = [schema]
    while pending:
        current = pending.pop()
        if not isinstance(current, Mapping) or id(current) in alternatives:
            continue
        alternatives[id(current)] = current
        pending.append(_resolve_schema_definition(current, root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(current.get(keyword), list):
                pending += current[keyword]
    return list(alternatives.values())


def _resolve_schema_definition(schema: Mapping[str, Any], root: Any) -> Any:
    """Returns the part of `root` that the `$ref` of `schema` names, or None."""
    if "$ref" not in schema:
        return None
    target = root
    for key in str(schema["$ref"]).split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _allows_null(schema: Any, root: Any) -> bool:
    """Returns whether `schema` explicitly declares null. An unconstrained schema does not."""
    return any(
        alternative.get("nullable") is True
        or alternative.get("type") == "null"
        or (isinstance(alternative.get("type"), list) and "null" in alternative["type"])
        or (isinstance(alternative.get("enum"), list) and None in alternative["enum"])
        for alternative in _list_schema_alternatives(schema, root)
    )


def _remove_schema_padding(schema: Any, *, is_padded: bool) -> Any:
    """Removes invalid nulls and, if `is_padded`, null defaults that the schema does not allow."""
    if isinstance(schema, list):
        return [_remove_schema_padding(item, is_padded=is_padded) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    cleaned: dict[str, Any] = {}
    for keyword, value in schema.items():
        if value is None:
            is_null_default = keyword == "default" and _allows_null(schema, None)
            if is_null_default or (keyword in _NULLABLE_KEYWORDS and not is_padded):
                cleaned[keyword] = None
        elif keyword in _VALUE_KEYWORDS:
            cleaned[keyword] = _remove_value_padding(value, schema, None) if is_padded else value
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
            cleaned[keyword] = {
                name: _remove_schema_padding(member, is_padded=is_padded)
                for name, member in value.items()
                if member is not None
            }
        else:
            cleaned[keyword] = _remove_schema_padding(value, is_padded=is_padded)
    return cleaned


def _get_calls(message: Mapping[str, Any]) -> Sequence[Any]:
    calls = message["tool_calls"]
    return calls if isinstance(calls, list | tuple) else ()


def _get_function(entry: Any) -> Mapping[str, Any]:
    """Returns the fields of a tool or a call, which may be wrapped in `{"function": ...}`."""
    function = (entry.get("function") or entry) if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _replace_field(entry: Any, name: str, value: Any) -> Any:
    """Returns the tool or call `entry` with another value for one field of its function."""
    function = _get_function(entry)
    if not function:
        return entry
    fields = {key: member for key, member in entry.items() if member is not None}
    if function is entry:
        return fields | {name: value}
    return fields | {"function": {**function, name: value}}
