"""The types and schemas that `output` takes, the answers that meet them, and the command line."""

import dataclasses
import datetime
import enum
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba import ConfigError
from soba.engine.output.answer_json import read_json
from soba.engine.output.native_schema import ReducedSchema
from soba.engine.output.types import output_spec
from support import chat, messages, ollama_chat, responses
from support.command import configure, defining, events_of, notices
from support.script import Fail
from support.server import ModelServer


class Kind(enum.Enum):
    BILL = "bill"


@dataclasses.dataclass
class Bill:
    kind: Kind
    due: datetime.datetime | None
    tags: list[str] = dataclasses.field(default_factory=list)


class Row(TypedDict):
    name: str
    size: NotRequired[int]


class Tree(msgspec.Struct, rename="camel"):
    leaf_count: Annotated[int, msgspec.Meta(ge=0)]
    children: "list[Tree]" = []


class Model(pydantic.BaseModel, strict=True):
    day: datetime.date = pydantic.Field(alias="Day")


@dataclasses.dataclass
class Holder:
    model: Model


DAY = datetime.date(2026, 1, 2)
MODEL = Model(Day=DAY)
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
DRAFT_7 = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "items": [{"$ref": "#/definitions/a"}],
    "definitions": {"a": {"type": "number", "multipleOf": 0.01}},
}


@pytest.mark.parametrize(
    ("output", "bad", "good", "expected"),
    [
        (
            Bill,
            {"kind": "bill", "due": "soon"},
            {"kind": "bill", "due": "2026-01-02T00:00:00", "tags": None},
            Bill(Kind.BILL, datetime.datetime(2026, 1, 2)),
        ),
        (Row, {"name": "a", "size": "2"}, {"name": "a", "size": 2.0}, {"name": "a", "size": 2}),
        (
            Tree,
            {"leafCount": -1},
            {"leafCount": 1, "children": [{"leafCount": 0}]},
            Tree(1, [Tree(0)]),
        ),
        (list[Model], [{"Day": "today"}], [{"Day": "2026-01-02"}], [MODEL]),
        (Holder, {"model": {}}, {"model": {"Day": "2026-01-02"}}, Holder(MODEL)),
        (Literal["yes", "no"], "maybe", {"final_output": "no"}, "no"),
        (dict[str, int], {"a": "b"}, {"final_output": 1}, {"final_output": 1}),
        (Row | None, 0, None, None),
        (DRAFT_7, [0.001], [19.99], [19.99]),
    ],
)
def test_each_kind_of_output_is_validated_and_converted(soba, output, bad, good, expected):
    result = soba.run(json.dumps(bad), json.dumps(good), output=output)
    assert (result.status, result.output) == ("completed", expected), result.error
    assert type(result.output) is type(expected)
    assert len(soba.server.requests) == 2


def test_a_time_has_its_format_in_the_schema_so_that_a_worker_can_check_it():
    due = output_spec(Bill).schema["$defs"]["Bill"]["properties"]["due"]
    assert {"type": "string", "format": "date-time"} in due["anyOf"]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("Invoice", "not an instance of str"),
        (MODEL, "not an instance of Model"),
        (Path, "has no JSON form"),
        ({"type": "obj"}, r"invalid at \$.type"),
        ({"const": {1, object()}}, "is not JSON"),
        ({"$ref": "#/$defs/absent"}, "not inside it"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"anyOf": [{"$ref": "#/x"}], "x": {"not": {"$ref": "#"}}}, "leads back to itself"),
        ({"$ref": "#/x", "x": {"type": 5}}, "invalid at"),
        ({"$schema": 5}, "not a string"),
        ({"patternProperties": {"(": {}}}, "cannot read"),
        ({"description": "x" * 70_000}, "the limit is 65,536"),
        (nested(64), "64 levels"),
    ],
)
def test_a_bad_output_is_refused_before_any_request(soba, output, cause):
    with pytest.raises(ConfigError, match=cause):
        soba.run(output=output)
    assert not soba.server.received


def test_a_reference_is_never_fetched(soba, server):
    server.routes["/schema"] = COUNT
    with pytest.raises(ConfigError, match="not inside it"):
        soba.run(output={"$ref": f"{server.origin}/schema"})
    assert not server.received


def test_logs_and_records_hold_plain_json_and_the_session_resumes(soba, home):
    result = soba.run('{"Day": "2026-01-02"}', output=Model, overrides={"logging": "full"})
    plain = b'"output":{"Day":"2026-01-02"}'
    assert result.output == MODEL
    assert sum(plain in path.read_bytes() for path in Path.home().rglob("*.jsonl")) == 2
    assert soba.run("Hello", session=result.session_id).text == "Hello"


def test_a_key_is_masked_in_the_output_even_if_it_is_escaped(soba, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-key-0123456789")
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in key)
    result = soba.run(f'{{"{key}": ["{escaped}"]}}', output=dict)
    assert result.output == {"[key hidden]": ["[key hidden]"]}
    assert key not in result.text


def test_an_answer_that_looks_like_a_call_is_only_output(soba, workspace):
    wanted = {"name": "write", "arguments": {"path": "a", "content": "b"}}
    assert soba.run(json.dumps(wanted), output=dict).output == wanted
    assert not (workspace / "a").exists()


@pytest.mark.slow
def test_a_run_whose_check_fails_has_no_output(soba):
    result = soba.run('{"n": 1}', output=COUNT, check="false", overrides={"checkAttempts": 1})
    assert (result.error.code, result.output) == ("check_failed", None)


FIELDS = {
    chat: lambda body: body.get("response_format", {}).get("json_schema"),
    responses: lambda body: body.get("text", {}).get("format"),
    messages: lambda body: body.get("output_config", {}).get("format"),
    ollama_chat: lambda body: body.get("format") and {"schema": body["format"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("wire", FIELDS, ids=lambda wire: wire.ADAPTER)
def test_each_wire_has_its_own_field_unless_that_would_stop_tool_calls(soba, wire):
    def run(*script, output=Row, **model):
        configure(**defining(server.provider(**model)))
        server.received.clear()
        server.play(*script)
        events = soba.events(output=output, overrides={"provider": "lab"})
        assert events[-1].result.status == "completed", events[-1].result.error
        return [FIELDS[wire](body) for body in server.requests], events

    with ModelServer(wire) as server:
        (first, second), _ = run("{}", '{"name": "a"}')
        assert first == (second if wire in (responses, messages) else None)
        is_strict = wire in (chat, responses)
        assert second.get("strict", False) == is_strict
        assert second["schema"]["required"] == (["name", "size"] if is_strict else ["name"])
        assert second["schema"]["additionalProperties"] is False
        earlier, later = (body.get("input") or body["messages"] for body in server.requests)
        assert later[: len(earlier) - 1] == earlier[:-1]
        assert server.requests[0]["tools"] == server.requests[1]["tools"]

        refusal = Fail(400, wire.error("Extra inputs are not permitted"))
        (_, refused, plain), events = run("{}", refusal, '{"name": "a"}')
        assert refused and not plain and len(notices(events, "output_format")) == 1

        (_, recursive), _ = run("{}", '{"leafCount": 1}', output=Tree)
        (_, mapping), _ = run("[]", "{}", output=dict[str, int])
        assert bool(recursive) == bool(mapping) == (wire is not messages)
        assert not (mapping and mapping.get("strict"))


SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.text('a`"{]\n:é', max_size=6)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text("a`"), v), max_leaves=6
)
FORMS = ["{}", "\ufeff {}\r\n", "```json\r\n{}\r\n```", "Here:\n```\n{}\n```\nDone.", "So: {}"]


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(VALUES, st.sampled_from(FORMS), st.sampled_from([None, 2]))
def test_json_is_read_however_it_is_presented(value, form, indent):
    assert read_json(form.format(json.dumps([value], indent=indent)), str) == [value]


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "See [1]",
        '[{"n": 1}',
        "NaN",
        "```\n1\n```\n```\n2\n```",
        "[" * 65 + "]" * 65,
        "[" * 99_999,
    ],
    ids=range(7),
)
def test_nothing_is_guessed_from_an_answer_that_is_not_one_json_value(answer):
    with pytest.raises(ValueError, match="answer"):
        read_json(answer, str)


def strict_answer(schema, root, choose):
    """An answer such as a provider in strict mode could give."""
    if "$ref" in schema:
        return strict_answer(root["$defs"][schema["$ref"].split("/")[-1]], root, choose)
    if "anyOf" in schema:
        return strict_answer(choose(schema["anyOf"]), root, choose)
    if schema["type"] == "object":
        assert schema["required"] == list(schema["properties"])
        return {k: strict_answer(v, root, choose) for k, v in schema["properties"].items()}
    if schema["type"] == "array":
        return [strict_answer(schema["items"], root, choose) for _ in range(choose([0, 1]))]
    return choose(
        schema.get("enum") or [{"null": None, "integer": 1, "string": "a"}[schema["type"]]]
    )


def objects(properties):
    def build(required):
        return {"type": "object", "properties": properties, "required": sorted(required)}

    return st.sets(st.sampled_from(sorted(properties))).map(build)


LEAVES = [
    {"type": "integer"},
    {"type": ["string", "null"]},
    {"enum": [1, "a"]},
    {"$ref": "#/$defs/a"},
]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items})
        | inner.map(lambda one: {"anyOf": [one, {"type": "null"}]})
        | st.dictionaries(st.sampled_from(["a", "items", "$ref"]), inner, min_size=1).flatmap(
            objects
        )
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(SCHEMAS, st.data())
def test_any_answer_in_strict_mode_meets_the_original_schema(schema, data):
    schema = schema | {"$defs": {"a": COUNT | {"required": []}}}
    reduced = ReducedSchema(output_spec(schema).schema)
    strict = reduced.native().strict
    answer = strict_answer(strict, strict, lambda options: data.draw(st.sampled_from(options)))
    assert strict["type"] == "object"
    jsonschema.validate(reduced.restore(answer), schema)


@pytest.mark.slow
def test_the_command_prints_only_the_json(soba, workspace):
    schema = {**COUNT, "description": "Café"}
    text = json.dumps(schema, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (workspace / "config").write_bytes(text.encode("utf-8-sig"))
    flags = ("--output-schema", "config")
    soba.server.play("One.", 'Here:\n```json\n{"n": 1}\n```', '{"n": 2}', "a", "b", "c")
    done = soba(*flags, "Count them")
    assert (done.returncode, done.stdout) == (0, '{"n":1}\n'), done.stderr
    assert events_of(soba(*flags, "--json", "Count them"))[-1]["result"]["output"] == {"n": 2}
    failed = soba(*flags, "Count them")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "no valid output in 3 attempts" in failed.stderr
    for words, cause in [((*flags, "-i"), "interface"), (("--output-schema", "no"), "Cannot read")]:
        refused = soba(*words, "Count them")
        assert (refused.returncode, refused.stdout) == (2, "") and cause in refused.stderr


@pytest.mark.slow
def test_pydantic_is_not_imported_for_other_types(soba):
    soba.server.play("[1]")
    program = f"import soba, sys; print(soba.run('Go', output=list[int], **{soba.options()}).output"
    program += ", 'pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1] False\n"
