import asyncio
import contextvars
import functools
import threading
from dataclasses import dataclass
from typing import Literal

import pytest

from soba import ConfigError, Tool, ToolError, open_session
from support.script import call

NUMBER = {"properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}


@dataclass
class Address:
    city: str


def ship(order: int, to: Address, speed: Literal["slow", "fast"] = "slow") -> dict:
    """Ship an order.

    Args:
        order: The order's number.
    """
    return {"order": order, "city": to.city, "speed": speed}


def offered(server):
    return server.last["tools"][-1]["function"]


def test_a_schema_comes_from_the_signature_and_the_docstring(soba, server):
    results = soba.use(call("ship", order=7, to={"city": "Oslo"}), tools=[ship])
    assert results == ['{"order":7,"city":"Oslo","speed":"slow"}']
    schema = offered(server)["parameters"]
    assert offered(server)["description"] == "Ship an order."
    assert schema["required"] == ["order", "to"]
    assert schema["properties"]["order"] == {
        "type": "integer",
        "description": "The order's number.",
    }
    assert schema["properties"]["speed"] == {
        "type": "string",
        "enum": ["fast", "slow"],
        "default": "slow",
    }


def test_bad_arguments_go_back_to_the_model_and_never_reach_the_function(soba):
    reached = []

    def typed(n: int) -> None:
        reached.append(n)

    results = soba.use(
        [call("typed", n="x"), call("typed"), call("typed", n=1, m=2), call("explicit", n=0)],
        tools=[typed, Tool("explicit", "", NUMBER, typed)],
    )
    assert ["Invalid arguments" in result for result in results] == [True] * 4 and reached == []


def test_async_functions_methods_and_explicit_schemas(soba):
    async def double(n: int, /) -> int:
        return 2 * n

    class Shop:
        def stock(self, item: str) -> str:
            return f"No {item}."

    tools = [double, Shop().stock, Tool("square", "Square it.", NUMBER, lambda n: [n * n])]
    calls = call("double", n=2), call("stock", item="tea"), call("square", n=3)
    assert soba.use(*calls, tools=tools) == ["4", "No tea.", "[9]"]


def test_what_a_partial_fills_in_is_out_of_the_models_reach(soba, server):
    def orders(status: str, customer: str) -> str:
        return f"{customer}: {status}"

    own, other = soba.use(
        call("orders", status="open"),
        call("orders", status="open", customer="bob"),
        tools=[functools.partial(orders, customer="ann")],
    )
    assert own == "ann: open" and "Invalid arguments" in other
    assert list(offered(server)["parameters"]["properties"]) == ["status"]


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ToolError("No such order."), "No such order."),
        (KeyError(7), "KeyError: 7"),
        (SystemExit(1), "SystemExit: 1"),
        (StopIteration(), "StopIteration"),
    ],
)
def test_an_exception_is_a_result_and_the_run_continues(soba, error, text):
    def fail() -> None:
        raise error

    assert soba.use(call("fail"), tools=[fail]) == [text]


def test_a_sync_function_sees_the_callers_context(soba):
    user = contextvars.ContextVar("user")
    user.set("ann")
    assert soba.use(call("who"), tools=[Tool("who", "", {}, lambda: user.get())]) == ["ann"]


def test_read_only_calls_of_one_turn_run_together(soba):
    barrier = threading.Barrier(2, timeout=20)
    meet = Tool("meet", "", {}, lambda: barrier.wait(), read_only=True)
    assert sorted(soba.use([call("meet"), call("meet")], tools=[meet])) == ["0", "1"]


def test_a_blocked_function_does_not_hold_up_cancelling(soba, server):
    release = threading.Event()

    async def main():
        def block() -> None:
            session.cancel()
            release.wait()

        async with open_session(**soba.options(tools=[block])) as session:
            return await session.run("Wait")

    server.play(call("block"))
    try:
        assert asyncio.run(main()).status == "cancelled"
    finally:
        release.set()


def untyped(order): ...
def variadic(*orders: int): ...
def mcp__shop__read(path: str): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([untyped], "`order` has no type"),
        ([variadic], "no fixed name"),
        ([generator], "generator"),
        ([lambda: 1], "cannot be a tool's name"),
        (["ship"], "needs a function"),
        ([mcp__shop__read], "`mcp__shop__read` is taken"),
        ([ship, ship], "`ship` is taken"),
    ],
)
def test_an_unusable_function_is_refused_before_any_request(soba, server, tools, message):
    with pytest.raises(ConfigError, match=message):
        soba.run(tools=tools)
    assert server.completions == []


def test_an_unusable_schema_is_refused_and_a_reference_is_never_fetched(server):
    for schema, message in [
        ({"type": "array"}, 'type "object"'),
        ({"properties": {"n": {"type": "int"}}}, "invalid at"),
        ({"properties": {"n": {"$ref": f"{server.url}/n.json"}}}, "not inside it"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Tool("tool", "", schema, print)
    assert server.received == []
