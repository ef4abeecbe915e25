"""The syntaxes in which the models of Jinja chat templates generate tool calls."""

import dataclasses

FUNCTION_OPENER = "<function="


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A block is `opener`, `prefix`, one or more calls, `suffix` and `closer`."""

    opener: str
    closer: str = ""
    prefix: str = ""
    suffix: str = ""
    call_separator: str | None = None  # None if a block has exactly one call
    block_separator: tuple[str, ...] = ()  # delimiters and text
    # The JSON before and after the arguments, in each layout that the model writes. `$name` is the
    # function's name, and `$index` is the call's number in the conversation.
    envelopes: tuple[tuple[str, str], ...] = (('{"name": "$name", "arguments": ', "}"),)
    has_name_header: bool = False  # the function's name also precedes `opener`
    has_tagged_arguments: bool = False  # XML-like tags replace the JSON


_GRANITE = CallFormat(
    opener="<|tool_call|>",
    prefix="[",
    suffix="]",
    call_separator=", ",
    envelopes=(('{"name": "$name", "arguments": ', "}"), ('{"arguments": ', ', "name": "$name"}')),
)
_QWEN = CallFormat(
    opener="<tool_call>", closer="</tool_call>", prefix="\n", suffix="\n", block_separator=("\n",)
)
_NORTH = CallFormat(
    opener="<|START_ACTION|>",
    closer="<|END_ACTION|>",
    prefix="[\n    ",
    suffix="\n]",
    call_separator=",\n    ",
    envelopes=(('{"tool_call_id": "$index", "tool_name": "$name", "parameters": ', "}"),),
)
_INKLING = CallFormat(
    opener="<|content_invoke_tool_json|>",
    closer="<|end_message|>",
    block_separator=("<|message_model|>",),
    envelopes=(('{"name":"$name","args":', "}"),),
    has_name_header=True,
)
_FORMATS = (_GRANITE, _QWEN, _NORTH, _INKLING)

# A model may use another format's delimiters: Granite 3.1 writes <tool_call> as ordinary text.
CALL_OPENERS = tuple(call_format.opener for call_format in _FORMATS)
CALL_CLOSERS = (_QWEN.closer, _NORTH.closer)  # Inkling's ends every message, not only calls


def detect_call_format(template_source: str) -> CallFormat | None:
    """Returns the format whose opener is in `template_source`, or None."""
    for call_format in _FORMATS:
        if call_format.opener in template_source:
            is_tagged = FUNCTION_OPENER in template_source
            return dataclasses.replace(call_format, has_tagged_arguments=is_tagged)
    return None
