"""The receipt that a run's events add up to, and how a terminal shows it."""

import json
import random

import msgspec
import pytest

from soba.core import formatting
from soba.core.results import Result
from soba.engine.remote.partial_receipt import PartialReceipt


def receipt_of(*events):
    receipt = PartialReceipt()
    for event in events:
        receipt.add_encoded(json.dumps(event).encode())
    return receipt.fill(Result(status="failed"))


def command(text, **outcome):
    started = {"type": "tool_started", "name": "bash", "arguments": {"command": text}}
    return [started, {"type": "tool_finished", **outcome}] if outcome else [started]


@pytest.mark.parametrize(
    ("cost_class", "costs", "total"),
    [
        ("own-key", [], None),
        ("own-key", [0], None),
        ("own-key", [1, None], None),
        ("own-key", [1, 2], 3),
        ("local", [0], 0),
    ],
)
def test_an_unknown_cost_is_never_zero(cost_class, costs, total):
    usage = ({"type": "usage", "cost": cost} for cost in costs)
    assert receipt_of({"type": "routed", "cost_class": cost_class}, *usage).cost == total


@pytest.mark.parametrize(("other", "total"), [(2, (3, True)), (None, (None, False))])
def test_only_a_known_cost_is_marked_as_an_estimate(other, total):
    estimate = {"type": "usage", "cost": 1, "estimated": True}
    result = receipt_of(estimate, {"type": "usage", "cost": other})
    assert (result.cost, result.cost_estimated) == total


def test_a_terminal_says_what_is_unknown():
    incomplete = "Incomplete receipt: what else the run changed or spent is unknown."
    assert formatting.receipt(receipt_of()) == [(incomplete, "unchecked")]
    result = receipt_of(
        *command("pytest old", exit_code=0),
        {"type": "tool_finished", "diff": "--- a/é.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"},
        *command("pytest refused", is_error=True),
        *command("pytest", exit_code=1),
        *command("make"),
    )
    assert [line for line, _ in formatting.receipt(result)] == [
        "Changed: é.py",
        incomplete,
        "Checked: pytest (exit 1)",
        "Checked: make (result unknown)",
    ]


def test_any_events_give_a_result_that_can_be_stored():
    chance = random.Random(21)
    kinds = ["routed", "message", "usage", "tool_started", "tool_finished"]
    values = [None, -1, 0, 1e308, "", "bash", "\0", ["a"], {"command": "a |"}, {"input_tokens": 7}]
    names = ["text", "name", "arguments", "diff", "changed", "exit_code", "usage", "cost"]
    for _ in range(200):
        events = [
            {
                "type": chance.choice(kinds),
                **{n: chance.choice(values) for n in chance.sample(names, 2)},
            }
            for _ in range(20)
        ]
        result = receipt_of(*events, [], "text")
        assert msgspec.json.decode(msgspec.json.encode(result), type=Result) == result


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_subagents_changes_and_checks_count_once(has_ended):
    steps = [{"type": "tool_finished", "changed": ["a"]}, *command("pytest", exit_code=0)]
    steps.append({"type": "message", "text": "The child's."})
    wrapped = [{"type": "child_event", "call_id": "t", "event": step} for step in steps]
    ended = [{"type": "tool_finished", "call_id": "t", "changed": ["a"]}] * has_ended
    result = receipt_of(*wrapped, *ended)
    assert (result.changed, len(result.checks), result.text) == (("a",), 1, "")
