"""Arguments as models send them."""

import json
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import of_type
from support.script import Call, bash, call

EDIT = {"path": "a", "old": "x", "new": "y"}
ITEM = {"old": "x", "new": "y"}
STEP = {"text": "Go", "status": "active"}
TRANSLATED = [
    ("read", {"file_path": "a", "description": "Look", "pages": None}, {"path": "a"}),
    ("read", {"filePath": "a", "path": "a"}, {"path": "a"}),
    ("read", {"path": "a", "startLine": 1, "end_line": 3}, {"path": "a", "offset": 1, "limit": 3}),
    ("read", json.dumps({"path": "a"}), {"path": "a"}),
    ("write", {"path": "a", "file_text": "x"}, {"path": "a", "content": "x"}),
    ("write", {"path": "b", "content": {"é": 1}}, {"path": "b", "content": '{\n  "é": 1\n}\n'}),
    ("write", {"path": "c.json", "content": []}, {"path": "c.json", "content": "[]\n"}),
    (
        "edit",
        {"file_path": "a", "old_string": "x", "new_string": "y", "replace_all": True},
        EDIT | {"all": True},
    ),
    ("edit", {"path": "a", "old": "y", "new": 12}, {"path": "a", "old": "y", "new": "12"}),
    ("edit", {"path": "a", "oldText": 12, "newText": "x"}, {"path": "a", "old": "12", "new": "x"}),
    (
        "edit",
        {"path": "a", "edits": json.dumps([{"old_string": "x", "newText": "y", "path": "a"}])},
        {"path": "a", "edits": [ITEM]},
    ),
    ("write", {"path": "a", "contents": "x"}, {"path": "a", "content": "x"}),
    ("edit", {"path": "a", "edits": ITEM}, {"path": "a", "edits": [ITEM]}),
    (
        "search",
        {"regex": "Y", "-i": True, "-n": True, "output_mode": "files_with_matches"},
        {"pattern": "Y", "ignore_case": True, "files_only": True},
    ),
    ("search", {"pattern": "y", "-C": 2}, {"pattern": "y", "context": 2}),
    ("bash", {"command": "true", "description": "Check"}, {"command": "true"}),
    ("bash", {"cmd": "true", "timeout_ms": 9500, "cwd": "."}, {"command": "true", "timeout": 9.5}),
    ("bash", {"command": ["bash", "-lc", "true"]}, {"command": "true"}),
    ("plan", {"steps": json.dumps([STEP])}, {"steps": [STEP]}),
    ("plan", {"todos": [{"content": "Go", "status": "in_progress"}]}, {"steps": [STEP]}),
]


def test_a_call_with_one_meaning_is_made_and_shown_normalized(soba, server, workspace):
    (workspace / "a").write_text("x")
    calls = [Call(tool, json.dumps(sent)) for tool, sent, _ in TRANSLATED]
    events = soba.events(calls, "Done.")
    started = {event.call_id: event.arguments for event in of_type(events, "tool_started")}
    assert [started[one.id] for one in calls] == [case[2] for case in TRANSLATED]
    assert [event.text for event in of_type(events, "tool_finished") if event.is_error] == []
    assert (workspace / "a").read_text() == "y"
    # The history keeps the model's own words.
    [history] = [m["tool_calls"] for m in server.requests[-1]["messages"] if m.get("tool_calls")]
    words = [one.arguments for one in calls]
    words[3] = '{"path":"a"}'  # servers want an object
    assert [one["function"]["arguments"] for one in history] == words


def test_a_field_that_could_change_the_effect_is_never_guessed(soba, workspace):
    (workspace / "a").write_text("x")
    calls = [
        bash("touch b", cwd="sub"),
        bash("touch b", dangerouslyDisableSandbox=True),
        bash(["touch b", "touch c"]),
        bash("touch b", cmd="touch c"),
        call("write", path="b", content="x", append=True),
        call("write", path="b", content=["line", "line"]),
        call("write", path="b", file_path="c", content="x"),
        call("edit", path="a", old="x", new=1.10),
        call("edit", path="a", old="x", new=True),
        *(call("search", pattern="x", **{flag: 1}) for flag in ("-L", "-I", "-c")),
        call("edit", **EDIT, expected_replacements=2),
        call("edit", path="a", edits=[ITEM | {"path": "b"}]),
    ]
    results = soba.use(calls)
    assert all(result.startswith("Invalid arguments") for result in results), results
    assert results[0].endswith("`cwd`. The fields are: command, timeout?, background?, escalate?")
    assert results[4].endswith("The fields are: path, content")
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"a": "x"}


def test_the_policy_and_approvals_see_the_normalized_call(soba, workspace):
    asked, key = [], "sk-0123456789abcdefghij"
    events = soba.events(
        [call("bash", cmd="touch denied"), call("bash", cmd=f"echo {key}", description="Say")],
        "Done.",
        overrides={"permissions": "ask", "denyCommands": ["touch"], "apiKey": key},
        approve=lambda request: asked.append(request.subject) or False,
    )
    assert "denyCommands" in of_type(events, "tool_finished")[0].text
    assert asked == ["echo [key hidden]"]
    assert of_type(events, "tool_started")[1].arguments == {"command": "echo [key hidden]"}


@dataclass
class Point:
    x: int
    tags: list[str]


def test_an_apps_tool_gets_json_as_its_schema_has_it_and_no_other_guess(soba):
    def edit(path: str, points: list[Point] | None = None, either: str | list[int] = "") -> str:
        """Takes a built-in's name."""
        return repr((path, points, either))

    def post(body: str) -> str:
        """Posts.

        Args:
            body: JSON text.
        """
        return body

    decoded, alias, not_text, encoded = soba.use(
        [
            call("edit", path="[1]", points=json.dumps([{"x": 1, "tags": '["a"]'}]), either="[2]"),
            call("edit", file_path="a"),
            call("edit", path={"a": 1}),
            call("post", body={"a": 1}),
        ],
        tools=[edit, post],
    )
    assert decoded == "('[1]', [Point(x=1, tags=['a'])], '[2]')"
    assert alias.endswith("The fields are: path, points?, either?")
    assert not_text.startswith("Invalid arguments")
    assert json.loads(encoded) == {"a": 1}


NAMES = st.sampled_from(
    [
        "path",
        "file_path",
        "edits",
        "old",
        "new_string",
        "all",
        "steps",
        "todos",
        "status",
        "end_line",
        "offset",
        "content",
        "pattern",
        "output_mode",
        "-n",
        "cwd",
        "timeout_ms",
        "description",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "[]", "{}", "[1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)
CALLS = st.tuples(
    st.sampled_from(["read", "write", "edit", "search", "bash", "jobs", "plan"]),
    st.dictionaries(NAMES, VALUES, max_size=4),
)


@settings(max_examples=5)
@given(batch=st.lists(CALLS, min_size=40, max_size=40))
def test_no_arguments_crash_a_tool_or_the_run(soba, batch):
    results = soba.use([call(tool, **arguments) for tool, arguments in batch])
    assert len(results) == 40 and not [text for text in results if "The tool failed" in text]
