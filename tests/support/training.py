"""Training records that the tests of `tuning` and of `moejax finetune` share."""

import datetime
import json

DATE = datetime.date(2025, 8, 5)


def make_chat_record(*contents):
    """Returns a record whose messages alternate between the user and the assistant."""
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]
    return {"messages": messages}


RECORDS = [
    *(make_chat_record(f"{n} + {n}?\u2028", f"{2 * n} é") for n in range(20)),
    {"text": "Sums. " * 9},
]


def write_records(path, records=RECORDS, line_ending="\n"):
    lines = [json.dumps(record, ensure_ascii=False) + line_ending for record in records]
    path.write_text("".join(lines), "utf-8")
    return path
