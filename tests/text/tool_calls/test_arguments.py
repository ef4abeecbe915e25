"""Repair of a tool call's arguments."""

import pytest

from moejax.text.tool_calls.arguments import parse_arguments
from tests.support.chat_cases import make_object_schema
from tests.support.template_cases import JSON_CALL, TOOLS


@pytest.mark.parametrize(
    ("text", "expected", "has_defect"),
    [
        ('{"city":"Lima"}', '{"city":"Lima"}', False),
        ('```json\n{city: "Li\nma"}}\n```', '{"city": "Li\\nma"}', False),
        ('{"city": 15001}', '{"city": "15001"}', False),
        (JSON_CALL, '{"city": "Lima"}', False),
        ('{"city": "a", "city": "b"}', None, True),
        ('{"city": "a"} {"city": "b"}', None, True),
        ('{"city": "\\ud800"}', None, True),
        ('{"city": "a", "days": 1e999}', None, True),
        ('{"city": "a", "days": true}', None, True),
        ('{"city": "Li', None, True),
        ("[" * 5000, None, True),
    ],
    ids=range(11),
)
def test_parse_arguments_repairs_or_returns_the_text(text, expected, has_defect):
    arguments, defects = parse_arguments(text, TOOLS[0]["function"])
    assert (arguments, bool(defects)) == (expected or text, has_defect)


def test_parse_arguments_handles_cyclic_and_exponential_references():
    definitions = {
        f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}"} for _ in range(2)]}
        for index in range(40)
    }
    definitions |= {"Loop": {"$ref": "#/$defs/Loop"}, "d40": {"type": "integer"}}
    schema = make_object_schema(a={"$ref": "#/$defs/d0"}, b={"$ref": "#/$defs/Loop"})
    function = {"name": "f", "parameters": schema | {"$defs": definitions}}
    assert parse_arguments('{"a": "1", "b": 2}', function) == ('{"a": 1, "b": 2}', ())
