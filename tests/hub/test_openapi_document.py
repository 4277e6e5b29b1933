"""Apps generate clients from the OpenAPI document, so its names and its types are promises."""

import json
import re
from pathlib import Path
from typing import get_args

import jsonschema
import pytest

from soba.core.events import AnyEvent
from soba.hub import openapi_document
from soba.hub.openapi_document import build_openapi_document
from soba.hub.routes import ApiOperation
from support.hub import Hub, Machine
from support.script import call

NAMES = Path(__file__).with_name("openapi_names.txt")
"""One line for each operation id and component. A line is never taken out."""


def operations(document):
    for path, by_method in document["paths"].items():
        for method, operation in by_method.items():
            yield f"{method.upper()} {path}", operation


def test_the_names_are_the_ones_that_were_promised():
    document = build_openapi_document()
    found = {f"operation {one['operationId']} {route}" for route, one in operations(document)}
    found |= {f"component {name}" for name in document["components"]["schemas"]}
    promised = set(NAMES.read_text().splitlines())
    assert sorted(promised - found) == [], "Released. Map a renamed class in _COMPONENT_NAMES"
    assert sorted(found - promised) == [], f"If these names are for good, add them to {NAMES.name}"


def test_every_component_has_its_title_and_is_referred_to():
    document = build_openapi_document()
    schemas = document["components"]["schemas"]
    assert [name for name, schema in schemas.items() if schema["title"] != name] == []
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    assert references == {f"#/components/schemas/{name}" for name in schemas}


def test_only_what_may_be_absent_is_optional():
    schemas = build_openapi_document()["components"]["schemas"]

    def optional(name):
        return set(schemas[name]["properties"]) - set(schemas[name]["required"])

    assert schemas["NewRun"]["required"] == ["prompt"]
    assert optional("Usage") == set()
    assert not optional("Result") & {"text", "error", "cost", "changed", "usage"}
    assert optional("Problem") == {"passed_over"}
    assert optional("TextDelta") == {"parent_run_id"}
    assert not optional("ToolFinished") & {"run_id", "seq", "is_error", "exit_code"}
    assert optional("ToolFinished") >= {"changed", "extent"}
    # With a `default`, openapi-typescript makes a field required.
    fields = [one for schema in schemas.values() for one in schema.get("properties", {}).values()]
    assert [field for field in fields if "default" in field] == []
    assert "`false`" in schemas["NewRun"]["properties"]["handoff"]["description"]


def test_events_are_a_union_in_every_form():
    document = build_openapi_document()
    schemas, union = document["components"]["schemas"], {"$ref": "#/components/schemas/Event"}
    mapping = {kind.type: f"#/components/schemas/{kind.__name__}" for kind in get_args(AnyEvent)}
    assert schemas["Event"]["discriminator"] == {"propertyName": "type", "mapping": mapping}
    assert {one["$ref"] for one in schemas["Event"]["oneOf"]} == set(mapping.values())
    forms = dict(document["paths"]["/v1/runs/{id}/events"]["get"]["responses"]["200"]["content"])
    assert forms.pop("text/event-stream") == {"schema": union}
    for form in forms.values():
        page = schemas[form["schema"]["$ref"].rpartition("/")[2]]
        assert page["properties"]["data"]["items"] == union, "Annotate it as list[AnyEvent]"


def test_queries_binary_bodies_and_paths_with_slashes_are_described(monkeypatch):
    query = {"user": str, "limit": int}
    route = ApiOperation(
        "put",
        "PUT",
        "/{path:path}",
        print,
        200,
        bytes,
        bytes,
        query=query,
        required_query=("user",),
    )
    monkeypatch.setattr(openapi_document, "OPERATIONS", [route])
    found = build_openapi_document.__wrapped__()["paths"]["/{path}"]["put"]
    assert found["parameters"] == [
        {"name": "path", "in": "path", "required": True, "schema": {"type": "string"}},
        {"name": "user", "in": "query", "required": True, "schema": {"type": "string"}},
        {"name": "limit", "in": "query", "required": False, "schema": {"type": "integer"}},
    ]
    binary = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    assert found["requestBody"]["content"] == found["responses"]["200"]["content"] == binary


@pytest.mark.slow
def test_what_a_hub_sends_meets_the_document_even_from_an_old_worker(tmp_path, old_release):
    document = build_openapi_document()

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)
        return value

    with Hub(tmp_path / "hub") as hub:
        app = hub.start().app()
        check("Link", app.link())
        check("Error", app.start().json())
        check("Error", app.state("none"))
        for user, variables in (("new", {}), ("old", old_release)):
            with Machine(tmp_path / user) as machine:
                machine.variables = variables
                machine.pair(app, "--access", "write", user=user)
                check("Machines", {"data": app.machines(user)})
                check("Route", app.http.post("/v1/route", json={"user": user}).json())
                write = call("write", path="a.txt", content="a\n")
                machine.server.play(write, call("read", path="a.txt"), "Done.")
                run = check("RunState", app.start(user=user).json())["id"]
                kinds = {check("Event", event)["type"] for event in app.events(run)}
                assert kinds >= {"routed", "tool_finished", "text_delta", "message", "usage"}
                assert check("RunState", app.state(run))["result"]["changed"] == ["a.txt"]
