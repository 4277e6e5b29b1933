"""Cheapest first: a run with a check moves to the next runtime only when one cannot finish it."""

import asyncio
import json
import os
import threading

import pytest

import soba as api
from support import claude_code
from support.command import cli, configure, defining, events_of, notices, of_type
from support.script import Fail, Turn, bash, call
from support.server import ModelServer

pytestmark = pytest.mark.slow
CHECK = "echo SAW_$(cat answer); grep -qx right answer"
CHEAPEST_FIRST = {"accept": ["local", "own-key"], "handoff": True, "check": CHECK}
FLAGS = "--accept", "local,subscription,own-key", "--handoff", "--check", CHECK
PRICE = {"input": 1000, "output": 0}


def answer(text):
    return bash(f"echo {text} > answer")


def outcomes(result):
    return [(one.runtime, one.status, one.error_code) for one in result.runtimes]


@pytest.fixture
def paid(server):
    with ModelServer() as second:
        provider = second.provider("paid", pricing=PRICE) | {"costClass": "own-key"}
        configure(**defining(provider, server.provider(), checkAttempts=2))
        yield second


def test_a_local_model_fails_claude_code_passes_and_one_undo_restores_all(
    server, monkeypatch, workspace
):
    configure(**defining(server.provider(), permissions="full"))
    (workspace / "answer").write_text("before")
    musing = Turn("MISLEADING", [answer("wrong"), bash("touch litter")], reasoning="MISLEADING")
    server.play(musing, call("plan", steps=["MISLEADING"]), *["It is MISLEADING."] * 3)
    with claude_code.Harness(monkeypatch) as claude:
        claude.subscribe()
        claude.play(claude.shell("echo right > answer; touch more"), "Fixed.")
        done = cli(*FLAGS, "Fix the answer")
    assert (done.returncode, done.stdout) == (0, "Fixed.\n")
    assert (
        "Runtime lab/scripted (local): did not pass the check, $0.00\nRuntime claude-code/"
    ) in done.stderr
    assert "(subscription): completed, $0.00\nChanged: answer, litter, more\n" in done.stderr
    given = json.dumps(claude.server.requests[0]["messages"])
    assert "Fix the answer" in given and "SAW_wrong" in given and "answer, litter" in given
    assert "MISLEADING" not in json.dumps(claude.server.requests)
    assert cli("undo").returncode == 0 and os.listdir(workspace) == ["answer"]
    assert (workspace / "answer").read_text() == "before"


def test_nothing_metered_is_contacted_when_the_local_model_passes(server, paid, monkeypatch):
    server.play(answer("wrong"), "One.", answer("right"), "Two.")
    with claude_code.Harness(monkeypatch) as claude:
        lines = events_of(cli("--json", *FLAGS, "Fix the answer"))
    result = lines[-1]["result"]
    assert (result["runtime"], result["verified"], result["cost"]) == ("lab", True, 0)
    assert (result["runtimes"], paid.received, claude.server.received) == ([], [], [])


@pytest.mark.parametrize(
    ("step", "status", "code"),
    [
        ("MISLEADING", "failed", "check_failed"),
        (lambda body: Turn("MISLEADING", [bash("true")]), "stalled", "stalled"),
        (lambda body: bash(f"echo MISLEADING {len(body['messages'])}"), "limit", "max_turns"),
        ("", "failed", "empty_reply"),
    ],
)
def test_the_next_gets_the_task_the_failure_and_limits_of_its_own(server, paid, step, status, code):
    server.play(answer("wrong"))
    server.otherwise = step
    paid.play(call("recall", query="MISLEADING"), "One.", answer("right"), "Two.")
    events = []
    result = api.run("Fix the answer", **CHEAPEST_FIRST, max_turns=8, on_event=events.append)
    assert (result.text, result.verified, result.runtime) == ("Two.", True, "paid")
    assert outcomes(result) == [("lab", status, code), ("paid", "completed", "")]
    assert [one.cost for one in result.runtimes] == [0, pytest.approx(result.cost)]
    assert result.runtimes[0].usage + result.runtimes[1].usage == result.usage
    _, prompt, note = paid.requests[0]["messages"]
    assert prompt["content"] == "Fix the answer" and "SAW_wrong" in note["content"]
    assert "MISLEADING" not in note["content"] and paid.tool_results()[0].startswith("Nothing")
    assert [event.runtime for event in of_type(events, "routed")] == ["lab", "paid"]
    assert len(of_type(events, "run_finished")) == len(notices(events, "handoff")) == 1


def test_all_of_the_users_words_go_along_and_so_do_earlier_answers(server, paid):
    sent = threading.Event()
    server.play(Turn("Option B is best.", reasoning="MISLEADING"))
    server.play(bash("rm x", escalate="Please"), lambda body: sent.wait(30) and "MISLEADING")
    server.otherwise = "MISLEADING"
    paid.play(answer("right"), "Done.", "Still here.")

    async def main():
        refuse = lambda request: api.Decision(False, user_message="Never remove x.")  # noqa: E731
        options = CHEAPEST_FIRST | {"check": None, "approve": refuse}
        async with api.open_session(**options) as session:
            await session.run("Which option?")
            running = asyncio.create_task(session.run("Do that", check=CHECK))
            while len(server.requests) < 3:
                await asyncio.sleep(0.01)
            session.steer("And be brief.")
            sent.set()
            return await running

    result = asyncio.run(main())
    given = json.dumps(paid.requests[0]["messages"])
    words = ["Which option?", "Option B is best.", "Do that", "Never remove x.", "And be brief."]
    assert sorted(words, key=given.index) == words and "MISLEADING" not in given
    resumed = api.run("And now?", session=result.session_id, **CHEAPEST_FIRST)
    assert resumed.runtime == "paid" and "MISLEADING" not in json.dumps(paid.last)


@pytest.mark.parametrize(
    ("keywords", "code", "notice"),
    [
        ({"accept": ["local", "subscription"]}, "check_failed", "No other runtime matches"),
        ({"runtimes": ["lab"]}, "check_failed", "No other runtime matches"),
        ({"handoff": False}, "check_failed", None),
        ({"check": None, "max_turns": 1}, "max_turns", None),
        ({"overrides": {"denyCommands": ["grep"]}}, "check_failed", None),
        ({"overrides": {"permissions": "read-only", "checkAttempts": 1}}, "check_failed", None),
    ],
)
def test_it_stays_where_moving_is_not_allowed_or_would_not_help(
    server, paid, keywords, code, notice
):
    server.play(bash("true"))
    server.otherwise, events = "Done.", []
    result = api.run("Go", **CHEAPEST_FIRST | keywords, on_event=events.append)
    assert (result.runtime, result.error.code, result.runtimes) == ("lab", code, ())
    assert [notice in text for text in notices(events, "no_handoff")] == [True] * bool(notice)
    assert paid.requests == []


def test_one_limit_on_cost_covers_every_runtime(server, paid):
    with ModelServer() as dear, ModelServer() as unpriced:
        providers = [
            one | {"costClass": "own-key"}
            for one in (
                unpriced.provider("unpriced"),
                paid.provider("paid", pricing=PRICE),
                dear.provider("dear", pricing=PRICE),
            )
        ]
        configure(**defining(*providers, server.provider(), checkAttempts=1))
        server.otherwise, paid.otherwise = "Done.", Turn("Done.", input_tokens=1000)
        events = []
        result = api.run("Go", **CHEAPEST_FIRST, max_cost=1, on_event=events.append)
    assert [one.runtime for one in result.runtimes] == ["lab", "paid"] and result.cost == 1
    assert "at the limit of $1" in notices(events, "no_handoff")[0]
    assert dear.requests == unpriced.requests == []


def test_a_runtime_that_is_refused_at_once_is_passed_over_too(server, paid):
    with ModelServer() as third:
        providers = server.provider(), paid.provider("second"), third.provider("third")
        configure(**defining(*providers, checkAttempts=1))
        server.play("MISLEADING")
        paid.play(Fail(401, paid.wire.error("Bad key.")))
        third.play(answer("right"), "Done.")
        result = api.run("Go", **CHEAPEST_FIRST)
    assert [one.error_code for one in result.runtimes] == ["check_failed", "auth", ""]
    assert [message["content"][:20] for message in third.requests[0]["messages"][1:]] == [
        "Go",
        "[Soba: Another model",
    ]


def test_a_flag_may_name_the_first_runtime_but_not_leave_what_is_accepted(server, paid):
    paid.play("One.", "Two.")
    server.play(answer("right"), "Done.")
    done = cli(*FLAGS, "-m", "paid/scripted", "Go")
    assert done.returncode == 0 and "Going on with lab, as paid did not pass" in done.stderr
    for flags, message in {
        ("--accept", "local", "--runtime", "paid"): "is own-key, which is not in `accept`: local.",
        ("--accept", "local,own_key"): "no cost class `own_key`. Did you mean",
        ("--runtimes", "lab,payd"): "no runtime `payd`. Did you mean",
        ("--accept", ""): "--accept is empty.",
    }.items():
        done = cli(*flags, "Go")
        assert done.returncode == 2 and message in done.stderr
