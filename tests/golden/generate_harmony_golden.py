"""Writes `tests/data/harmony.json`: the test conversations as openai-harmony renders them.

The library downloads its vocabulary. Usage: python -m tests.golden.generate_harmony_golden
"""

import json

import openai_harmony as harmony

from tests.support.cases import DATA_DIRECTORY
from tests.support.chat_cases import CHATS, DATE


def make_message(role, content):
    return harmony.Message.from_role_and_content(harmony.Role(role), content)


def build_instruction_messages(instructions, tools, reasoning_effort):
    """Returns the system message, and the developer message if there is one."""
    system = harmony.SystemContent.new().with_conversation_start_date(DATE.isoformat())
    system = system.with_reasoning_effort(harmony.ReasoningEffort(reasoning_effort.title()))
    if instructions is None and not tools:
        return [make_message("system", system)]
    developer = harmony.DeveloperContent(instructions=instructions)
    if tools:
        functions = [tool["function"] for tool in tools]
        descriptions = [
            harmony.ToolDescription(**function | {"description": function["description"] or ""})
            for function in functions
        ]
        developer.with_function_tools(descriptions)
    return [make_message("system", system), make_message("developer", developer)]


def render_conversation(encoding, messages, tools=(), reasoning_effort="medium"):
    instructions = None
    if messages[0]["role"] in ("system", "developer"):
        instructions = messages[0]["content"]
        messages = messages[1:]
    turns = build_instruction_messages(instructions, tools, reasoning_effort)
    recipients = {}  # by call id
    for message in messages:
        role = message["role"]
        calls = message.get("tool_calls", [])
        if role == "assistant":
            if message.get("reasoning"):
                turns.append(make_message(role, message["reasoning"]).with_channel("analysis"))
            channel = "commentary" if calls else "final"
            turns.append(make_message(role, message["content"]).with_channel(channel))
        else:
            name = recipients[message["tool_call_id"]] if role == "tool" else message.get("name")
            author = harmony.Author(role=harmony.Role(role), name=name)
            turns.append(harmony.Message.from_author_and_content(author, message["content"]))
        if role == "tool":
            turns[-1].with_channel("commentary").with_recipient("assistant")
        for call in calls:
            recipient = f"functions.{call['function']['name']}"
            recipients[call["id"]] = recipient
            turn = make_message(role, call["function"]["arguments"]).with_channel("commentary")
            turns.append(turn.with_recipient(recipient).with_content_type("<|constrain|>json"))
        # The format drops reasoning after every answer; the library does so only for the first.
        if role == "assistant" and not calls:
            turns = [turn for turn in turns if turn.channel != "analysis"]
    conversation = harmony.Conversation.from_messages(turns)
    return encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)


def main():
    encoding = harmony.load_harmony_encoding("HarmonyGptOss")
    golden = {}
    for name, (messages, options) in CHATS.items():
        token_ids = render_conversation(encoding, messages, **options)
        golden[name] = {"ids": token_ids, "text": encoding.decode(token_ids)}
    (DATA_DIRECTORY / "harmony.json").write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    main()
