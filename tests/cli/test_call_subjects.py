"""How a tool call is described in a run's progress."""

import pytest

from soba.core.formatting import call_subject


@pytest.mark.parametrize(
    ("tool", "arguments", "subject"),
    [
        ("search", {"pattern": "add", "path": "src"}, "add src"),
        ("search", {"pattern": ""}, ""),
        ("search", {}, ""),
        ("plan", {"steps": ["Fix it"]}, ""),
        ("search", {"query": "shoes"}, '{"query":"shoes"}'),
        ("recall", {"path": "notes.md", "depth": 2}, "notes.md"),
        ("plan", {"city": "Oslo"}, '{"city":"Oslo"}'),
    ],
)
def test_an_apps_tool_may_have_a_built_ins_name(tool, arguments, subject):
    assert call_subject(tool, arguments) == subject
