"""Builds the grammar of a reply for the model of a Jinja chat template, in llguidance's Lark.

The grammar has to admit the tokens with which the model itself starts a call or an answer. If it
masks one of them, the model is forced into the other, and invents a result or calls forever.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from moejax.errors import InvalidSchemaError
from moejax.text.conversation import Conversation, Tool
from moejax.text.grammar.rules import (
    ANY_TEXT,
    build_arguments_rule,
    build_json_rule,
    build_literal,
    build_tool_json_rule,
    format_grammar,
)
from moejax.text.json_schema import (
    get_enum_values,
    get_schema_keyword,
    map_subschemas,
    resolve_reference,
)
from moejax.text.templates.parser import ReasoningFormat, ReasoningState
from moejax.text.tool_calls.formats import CALL_OPENERS, FUNCTION_OPENER, CallFormat
from moejax.text.vocabulary import Vocabulary

# These constants describe tagged calls.
_VALUE_SUFFIX = build_literal("\n</parameter>\n")
# A string has no quotes, so it must not contain a tag at which the parser could end it.
_NO_TAGS = r"~/(?s:.*)(<\s?\/?\s?parameter|<\/?tool_call>|<function=)(?s:.*)/"
_ANY_PARAMETER = r"/<parameter=[A-Za-z0-9_.-]{1,128}>\n/"
_MAX_SUBSCHEMAS = 256  # of one argument, because references may be cyclic
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable"}
_ANNOTATIONS |= {"$schema", "$comment", "$defs", "definitions"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = {"type", "minLength", "maxLength"}


class GrammarBuilder:
    """Builds one grammar, for `conversation`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        conversation: Conversation,
        reasoning_format: ReasoningFormat | None,
    ) -> None:
        self._special_tokens = vocabulary.special_token_ids
        self._conversation = conversation
        self._reasoning_format = reasoning_format
        self._allows_text = conversation.schema is None and not conversation.required_tools
        self._rules = {"TEXT": ANY_TEXT}

    def build_grammar(self, call_format: CallFormat | None, initial_state: ReasoningState) -> str:
        """Returns the grammar. `call_format` is None if no tools are offered."""
        choices = []
        if not self._conversation.required_tools:
            self._rules["answer"] = self._build_answer_rule(initial_state)
            choices.append("answer")
        if call_format:
            self._rules["calls"] = self._build_calls_rule(call_format)
            choices.append("calls")
        self._rules["start"] = (
            f"{self._build_reasoning_rule(initial_state)} ({' | '.join(choices)})"
        )
        return format_grammar(self._rules)

    def _build_reasoning_rule(self, initial_state: ReasoningState) -> str:
        reasoning_format = self._reasoning_format
        if reasoning_format is None or not self._conversation.requests_reasoning:
            return ""
        closer = reasoning_format.closer
        choices = [f"TEXT? {token}" for token in self._select_special_tokens([closer])]
        if not (choices and reasoning_format.answer_opener):  # as `ReasoningParser` matches it
            self._rules["reasoning_text[lazy]"] = f"TEXT {build_literal(closer)}"
            choices.append("reasoning_text")
        self._rules["reasoning"] = " | ".join(choices)
        if reasoning_format.answer_opener:
            gap = self._build_delimiter(reasoning_format.message_opener)
        else:
            gap = r"/\n{1,2}/?"
        if initial_state == "reasoning":
            return f"reasoning {gap}"
        return f"({self._build_delimiter(reasoning_format.opener)} reasoning {gap})?"

    def _build_answer_rule(self, initial_state: ReasoningState) -> str:
        if self._conversation.schema is None:
            return f"{self._build_earlier_messages()} TEXT"
        parts = [build_json_rule(self._conversation.schema)]
        if reasoning_format := self._reasoning_format:
            if reasoning_format.answer_opener and initial_state != "answer":
                parts.insert(0, f"{self._build_delimiter(reasoning_format.answer_opener)}?")
            # A closer that is ordinary text could not be told from text in a JSON string.
            closers = self._select_special_tokens([reasoning_format.answer_closer])
            parts += (f"{closer}?" for closer in closers)
        return " ".join(parts)

    def _build_earlier_messages(self) -> str:
        """Returns the expression for free text up to its last special token."""
        reasoning_format = self._reasoning_format
        if reasoning_format is None:
            return ""
        tokens = self._select_special_tokens(
            [
                reasoning_format.answer_opener,
                reasoning_format.answer_closer,
                reasoning_format.message_opener,
            ]
        )
        return f"(TEXT? ({' | '.join(tokens)}))*" if tokens else ""

    def _build_calls_rule(self, call_format: CallFormat) -> str:
        """A required call is single. Otherwise the model chooses the number of calls."""
        tools = self._conversation.required_tools or self._conversation.tools
        calls = [self._add_call(call_format, index, tool) for index, tool in enumerate(tools)]
        self._rules["call"] = " | ".join(calls)
        self._rules["opener"] = self._build_opener_rule()
        prefix = _build_text_rule(call_format.prefix)
        suffix = _build_text_rule(call_format.suffix)
        closer = self._build_delimiter(call_format.closer)
        is_repeatable = not self._conversation.required_tools

        if call_format.call_separator is not None:
            separator = _build_text_rule(call_format.call_separator)
            more_calls = f"({separator} call)*" if is_repeatable else ""
            return f"opener {prefix} call {more_calls} {suffix} {_make_optional_rule(closer)}"

        blocks = [f"opener {prefix} call"]
        if call_format.has_name_header and not self._allows_text:
            blocks = [
                f"{_build_text_rule(tool['name'])}? opener {call}"
                for tool, call in zip(tools, calls, strict=True)
            ]
        if call_format.has_tagged_arguments:  # Qwen3-Coder often omits the opener
            function_tag = _build_text_rule(FUNCTION_OPENER)
            bare_opener = function_tag
            if self._allows_text:
                self._rules["text_and_function[lazy]"] = f"TEXT {function_tag}"
                bare_opener = "text_and_function"
            blocks = [f"(opener {_make_optional_rule(prefix)} {function_tag} | {bare_opener}) call"]
        self._rules["block"] = f"({' | '.join(blocks)}) {suffix}"
        separator = " ".join(map(self._build_delimiter, call_format.block_separator))
        # Free text before the next opener includes the separator.
        separator = "" if self._allows_text else separator
        more_blocks = f"({closer} {separator} block)*" if is_repeatable else ""
        return f"block {more_blocks} {_make_optional_rule(closer)}"

    def _build_opener_rule(self) -> str:
        """Admits every opener that the parser recognizes, as a special token or as text."""
        tokens = self._select_special_tokens(CALL_OPENERS)
        texts = list(map(build_literal, CALL_OPENERS))
        if not self._allows_text:
            return " | ".join([*tokens, *texts])
        self._rules["text_and_opener[lazy]"] = f"TEXT ({' | '.join(texts)})"
        choices = ["text_and_opener", *(f"TEXT? {token}" for token in tokens)]
        return f"{self._build_earlier_messages()} ({' | '.join(choices)})"

    def _add_call(self, call_format: CallFormat, index: int, tool: Tool) -> str:
        """Adds the rules for one call of `tool`, and returns the name of the outermost."""
        name = f"call_{index}"
        if call_format.has_tagged_arguments:
            self._rules |= _build_tagged_rules(name, tool)
            return name
        self._rules[f"arguments_{index}"] = build_arguments_rule(tool)
        self._rules[name] = " | ".join(
            f"{_build_envelope_rule(before, tool)} arguments_{index} "
            f"{_build_envelope_rule(after, tool)}"
            for before, after in call_format.envelopes
        )
        return name

    def _build_delimiter(self, delimiter: str) -> str:
        tokens = self._select_special_tokens([delimiter])
        return tokens[0] if tokens else _build_text_rule(delimiter)

    def _select_special_tokens(self, delimiters: Iterable[str]) -> Sequence[str]:
        """Returns the literals of those `delimiters` that are special tokens."""
        return [
            build_literal(self._special_tokens[delimiter])
            for delimiter in delimiters
            if delimiter in self._special_tokens
        ]


def _build_envelope_rule(layout: str, tool: Tool) -> str:
    pieces = layout.replace("$name", tool["name"]).split("$index")
    return " /[0-9]{1,6}/ ".join(map(build_literal, pieces))


def _build_text_rule(text: str) -> str:
    return build_literal(text) if text else ""


def _make_optional_rule(expression: str) -> str:
    return f"{expression}?" if expression else ""


def _build_tagged_rules(rule_name: str, tool: Tool) -> dict[str, str]:
    """Returns the rules for a Qwen3-Coder call of `tool`, which has a tag for each argument.

    The rule named `rule_name` matches what follows `<function=`.
    """
    build_arguments_rule(tool)  # rejects a schema that is invalid, or that strict cannot enforce
    root = tool.get("parameters", {})
    schema = root if "$ref" not in root else resolve_reference(root, root)
    _check_keywords(tool, schema, _OBJECT_KEYWORDS)
    required = schema.get("required", [])
    properties = schema.get("properties", {})
    rules = {}
    parts = [build_literal(f"{tool['name']}>\n")]
    for index, key in enumerate(dict.fromkeys([*properties, *required])):
        choices: list[str] = []
        for alternative in _expand_alternatives(tool, properties.get(key, {})):
            if alternative.get("type", "string") == "string" and not get_enum_values(alternative):
                terminal = f"{rule_name.upper()}_{index}_{len(choices)}"
                rules[terminal] = _build_tagged_string(tool, alternative)
                choices.append(terminal)
            else:
                choices.append(_build_tagged_value(tool, alternative))
        if choices:
            opener = build_literal(f"<parameter={key}>\n")
            quantifier = "" if key in required else "?"
            parts.append(f"({opener} ({' | '.join(choices)})){quantifier}")
    is_open = bool(schema) and schema.get("additionalProperties") is not False
    if is_open and "properties" not in schema and not tool.get("strict"):
        terminal = f"{rule_name.upper()}_ANY"
        rules[terminal] = _build_tagged_string(tool, {})
        parts.append(f"({_ANY_PARAMETER} {terminal})*")
    return rules | {rule_name: " ".join([*parts, build_literal("</function>")])}


def _expand_alternatives(tool: Tool, schema: Any) -> Iterator[Mapping[str, Any]]:
    """Yields schemas of at most one type each, whose union is `schema`."""
    pending = [schema]
    for _ in range(_MAX_SUBSCHEMAS):
        if not pending:
            return
        schema = pending.pop()
        if not isinstance(schema, Mapping):
            pending += [{}] if schema else []
            continue
        match list(schema.keys() - _ANNOTATIONS):
            case ["$ref"]:
                pending.append(resolve_reference(schema, tool["parameters"]))
            case ["anyOf"]:
                pending += schema["anyOf"]
            case ["allOf"] if len(schema["allOf"]) == 1:
                pending += schema["allOf"]
            case ["oneOf"] if not tool.get("strict"):
                pending += schema["oneOf"]
            case _ if isinstance(schema.get("type"), list) and not get_enum_values(schema):
                pending += ({**schema, "type": name} for name in schema["type"])
            case _ if "properties" in schema and "type" not in schema:
                yield {**schema, "type": "object"}
            case _:
                yield schema
    raise InvalidSchemaError(
        f"the schema of {tool['name']} cannot be used: an argument has more than "
        f"{_MAX_SUBSCHEMAS} alternatives"
    )


def _build_tagged_string(tool: Tool, schema: Mapping[str, Any]) -> str:
    _check_keywords(tool, schema, _STRING_KEYWORDS)
    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    # The suffix is part of the terminal, because llguidance's lexer does not backtrack.
    return f"(/(?s:.{{{lengths}}})/ & {_NO_TAGS}) {_VALUE_SUFFIX}"


def _build_tagged_value(tool: Tool, schema: Mapping[str, Any]) -> str:
    if options := get_enum_values(schema):
        texts = (option if isinstance(option, str) else json.dumps(option) for option in options)
        return " | ".join(build_literal(f"{text}\n</parameter>\n") for text in texts)
    if "$ref" in json.dumps(schema):
        root = map_subschemas(tool["parameters"], _rebase_reference)
        schema = {**map_subschemas(schema, _rebase_reference), "$defs": {"root": root}}
    return f"{build_tool_json_rule(tool, schema)} {_VALUE_SUFFIX}"


def _rebase_reference(schema: dict[str, Any]) -> dict[str, Any]:
    """Redirects a local `$ref` into the copy of the root schema at `#/$defs/root`."""
    reference = get_schema_keyword(schema, "$ref", str)
    if reference is None or not reference.startswith("#"):
        return schema
    return schema | {"$ref": f"#/$defs/root{reference[1:]}"}


def _check_keywords(tool: Tool, schema: Mapping[str, Any], supported: set[str]) -> None:
    if tool.get("strict") and (keywords := schema.keys() - supported - _ANNOTATIONS):
        raise InvalidSchemaError(
            f"the schema of {tool['name']} cannot be used with strict=true: {min(keywords)!r} "
            f"cannot be enforced in this model's tagged calls, only {', '.join(sorted(supported))}"
        )
