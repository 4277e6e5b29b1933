"""Apps generate clients from the OpenAPI document, so the names in it must never change."""

import json
import re

from soba.hub.openapi_document import build_openapi_document

OPERATION_IDS = {
    "POST /v1/users/{user}/link": "link",
    "GET /v1/users/{user}/machines": "list_machines",
    "DELETE /v1/machines/{id}": "delete_machine",
    "POST /v1/route": "route",
    "POST /v1/runs": "create_run",
    "GET /v1/runs/{id}": "get_run",
    "GET /v1/runs/{id}/events": "run_events",
    "POST /v1/runs/{id}/cancel": "cancel_run",
    "POST /v1/runs/{id}/tool-results": "tool_results",
    "GET /v1/models": "list_models",
    "POST /v1/chat/completions": "chat_completions",
    "POST /v1/pair": "pair",
    "POST /v1/unpair": "unpair",
}
COMPONENTS = """
AppTool ChatRequest Check Choice Error GrantSummary Link Machine Machines NewRun Offer
OfferedModel Paired Pairing PassedOver Pricing Problem ReasoningSupport Result Route
RouteRequest RunError RunState Tier ToolAnswer Usage Withheld
"""


def test_operation_ids_are_the_released_ones():
    found = {
        f"{method.upper()} {path}": operation["operationId"]
        for path, operations in build_openapi_document()["paths"].items()
        for method, operation in operations.items()
    }
    assert found == OPERATION_IDS


def test_component_names_are_the_released_ones():
    document = build_openapi_document()
    titles = {name: schema["title"] for name, schema in document["components"]["schemas"].items()}
    released = COMPONENTS.split()
    assert titles == {name: name for name in released}, "Map a renamed class in _COMPONENT_NAMES"
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    assert references == {f"#/components/schemas/{name}" for name in released}
