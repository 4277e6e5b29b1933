import asyncio
import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import soba as api
from soba import Decision
from support import chat, messages, ollama_chat, responses
from support.command import defining, notices, of_type
from support.long_session import CONSTRAINT, Driver, emit, is_summary
from support.script import Fail, Turn, call
from support.server import ModelServer

pytestmark = pytest.mark.usefixtures("brisk")

NOTES = "Decisions: keep the parser."


def triggers(events):
    return [(e.trigger, e.method) for e in of_type(events, "compaction_finished")]


def talk(tokens, *calls):
    """A turn of the model's own text, which no stub can shrink."""
    return Turn("word " * (tokens * 3 // 5), list(calls) or [call("emit", size=1, seed=tokens)])


def window(size=16_000, **compaction):
    return {
        "contextWindow": size,
        "maxTurns": 0,
        "maxStalledIterations": 0,
        "compaction": compaction,
    }


@pytest.fixture
def play(soba, server):
    """Play a script, with summaries answered on the side, against a server that keeps a window."""

    def events(*script, summary=NOTES, size=16_000, compaction=None, **options):
        steps = list(script)
        server.window = server.window or size
        server.otherwise = lambda body: summary if is_summary(body) else steps.pop(0)
        overrides = window(size, **(compaction or {})) | options.pop("overrides", {})
        return soba.events(overrides=overrides, tools=[emit], **options)

    return events


def capsule(server):
    return server.last["messages"][1]["content"]


@pytest.mark.parametrize("summaries", ["work", "fail or hang"])
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_two_thousand_turns_in_a_small_window(soba, server, summaries):
    server.window = 16_384
    server.keeps_requests = False
    failures = [Fail(400, "No"), Turn(ending="hang"), Fail(503), Turn(calls=[call("emit")]), ""]
    server.otherwise = driver = Driver(2000, [NOTES] if summaries == "work" else failures)
    overrides = window(16_384, timeoutMs=5000 if summaries == "work" else 30)

    async def main():
        async with api.open_session(**soba.options(overrides, tools=[emit])) as session:
            await session.run(f"Build it. {CONSTRAINT}")
            await session.run("Also: answer in French.")
            while not driver.finished:
                assert (await session.run(f"Go on from turn {driver.turn}.")).status == "completed"

    asyncio.run(main())
    assert server.rejections == [] and driver.summaries > 10
    last = server.last["messages"]
    assert CONSTRAINT in capsule(server) and "Also: answer in French." in capsule(server)
    listed = capsule(server).split("## Files changed\n")[1].split("\n\n")[0].splitlines()
    recent = [path for path in driver.written if path not in listed]
    assert listed == driver.written[: len(listed)]
    assert all(path in json.dumps(last[2:]) for path in recent)
    assert driver.early_line in server.tool_results()[-1].splitlines()
    assert (NOTES in capsule(server)) == (summaries == "work")


SIZES = st.sampled_from([1, 50, 500, 3000, 20_000, 200_000])
TURNS = st.tuples(st.sampled_from([0, 100, 2500, 9000]), st.lists(SIZES, min_size=0, max_size=6))


@settings(max_examples=30)
@example(
    size=5066,
    turns=[(100, [200_000, 200_000, 1, 500]), (100, [1]), (0, [1])],
    auto=False,
    wire=messages,
    filler="word ",
)
@given(
    size=st.integers(4096, 40_000),
    turns=st.lists(TURNS, min_size=1, max_size=25),
    auto=st.booleans(),
    wire=st.sampled_from([chat, messages, responses, ollama_chat]),
    filler=st.sampled_from(["word ", "漢字", '"\n']),
)
@pytest.mark.slow
def test_random_histories_stay_paired_and_under_the_hard_limit(size, turns, auto, wire, filler):
    steps = [
        Turn(
            (filler * length)[:length] + ".",
            [call("emit", size=one, seed=n) for n, one in enumerate(sizes)],
            reasoning="Hm. " * (length // 20),
        )
        for length, sizes in turns
    ]
    seen = []

    async def main():
        overrides = defining(server.provider(), **window(size, auto=auto))
        async with api.open_session(overrides=overrides, tools=[emit], save=False) as session:
            while steps:
                result = await session.run(filler * 40, on_event=seen.append)
                assert result.status == "completed", result.error

    with ModelServer(wire) as server:
        server.routes |= ollama_chat.routes(scripted=["tools"])
        server.otherwise = lambda b: (
            filler * 3000 if is_summary(b) else steps.pop(0) if steps else "."
        )
        asyncio.run(main())
    hard = size - min(8192, size // 4) - size // 8
    assert server.rejections == []
    assert max(len(request.raw) // 3 for request in server.completions) <= hard
    assert len(of_type(seen, "compaction_started")) == len(triggers(seen)) <= 2 * len(turns)


def test_stubs_come_first_and_need_no_model(play, server):
    calls = [call("emit", size=4000, seed=n) for n in range(8)]
    events = play(*calls, call("recall", query=calls[0].id), "Done.")
    assert set(triggers(events)) == {("threshold", "stubs")}
    assert not any(map(is_summary, server.requests))
    assert calls[0].id in server.tool_results()[0]
    assert emit(4000, 0) in server.tool_results()[-1]
    offered = ["recall" in chat.tool_names(body) for body in server.requests]
    assert offered == sorted(offered) and not offered[0] and offered[-1]


def test_code_writes_the_exact_part_and_the_model_adds_notes(play, server, workspace):
    (workspace / "seen.txt").write_text("text")
    work = [
        call("plan", steps=[{"text": "Parse", "status": "active"}]),
        call("read", path="seen.txt"),
        call("bash", command="echo made > made.txt; exit 3"),
    ]
    # Short turns, so that none leaps from below the threshold to the hard limit.
    events = play(work, *(talk(600 + n) for n in range(14)), "Done.", prompt=CONSTRAINT)
    assert triggers(events) == [("threshold", "capsule")]
    for exact in (
        f"<user>\n{CONSTRAINT}\n</user>",
        "[active] Parse",
        "## Files changed\nmade.txt",
        "## Files read\nseen.txt",
        "$ echo made > made.txt; exit 3  [exit 3]",
        NOTES,
    ):
        assert exact in capsule(server)
    assert len(of_type(events, "usage")) == len(server.requests)  # the summary is paid for


def test_with_auto_off_only_the_hard_limit_compacts(play):
    events = play(*(talk(2000 + n) for n in range(6)), "Done.", compaction={"auto": False})
    assert triggers(events) == [("hard_limit", "capsule")]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_milestone(play, enabled):
    done = call("plan", steps=[{"text": "Parse", "status": "done"}])
    script = [talk(15_000), talk(15_001), talk(15_002), done, "Done."]
    events = play(*script, size=200_000, compaction={"compactOnMilestone": enabled})
    assert triggers(events) == [("milestone", "capsule")] * enabled


def test_a_finished_run_is_compacted_only_when_the_next_begins_and_is_not_restarted(play, server):
    first = play(talk(15_000), talk(15_001), talk(15_002), "Done.", size=200_000, prompt="Task one")
    assert (triggers(first), len(server.requests)) == ([], 4)
    session = first[-1].result.session_id
    options = {"size": 200_000, "compaction": {"keepRecentTokens": 20}}
    second = play("Two done.", prompt="Task two", session=session, **options)
    assert triggers(second) == [("turn_complete", "capsule")]
    assert "<user answered>\nTask one" in capsule(server)
    assert server.last["messages"][-1]["content"] == "Task two"


@pytest.mark.parametrize(
    "compaction",
    [
        {"minTokensForAutoCompact": 60_000},
        {"minReclaimableTokens": 40_000},
        {"minSavingsRatio": 0.9},
    ],
)
def test_a_soft_trigger_must_pay(play, compaction):
    done = call("plan", steps=[{"text": "Parse", "status": "done"}])
    script = [talk(15_000), talk(15_001), talk(15_002), done, "Done."]
    assert not of_type(play(*script, size=200_000, compaction=compaction), "compaction_started")


def test_savings_are_checked_again_after_the_summary(play, server):
    done = call("plan", steps=[{"text": "Parse", "status": "done"}])
    script = [talk(15_000), talk(18_000), done, "Done."]
    events = play(*script, size=200_000, summary="long " * 6000)
    assert triggers(events) == [("milestone", "none")]
    assert capsule(server) == "Do the task"


def test_an_overflow_compacts_and_retries_once(play, server):
    server.window = 16_000  # a tenth of what Soba is told
    events = play(*(talk(2000 + n) for n in range(4)), "Done.", size=160_000)
    assert events[-1].result.status == "completed"
    assert triggers(events) == [("overflow", "capsule")] and len(server.rejections) == 1


def test_a_second_overflow_ends_the_run(play, server):
    full = Fail(400, chat.error("prompt is too long"))
    events = play(talk(2000), talk(2001), full, full, "Never sent.")
    assert (events[-1].result.error.code, len(triggers(events))) == ("overflow", 1)


def test_the_providers_count_outranks_the_estimate(play):
    dense = talk(2000)
    dense.input_tokens = 9500
    assert triggers(play(talk(2001), dense, "Done."))[0][0] == "hard_limit"


def test_a_task_that_cannot_fit_is_never_sent_and_the_session_survives_it(play, server):
    result = play(prompt="START " + "log line\n" * 20_000 + "END")[-1].result
    assert (result.error.code, server.requests) == ("overflow", [])
    assert play("Done.", session=result.session_id)[-1].result.status == "completed"
    assert "START" in capsule(server) and "END" in capsule(server)


def test_lapsed_credentials_at_a_compaction_are_final(play, server):
    denied = Fail(401, chat.error("Expired"))
    events = play(*(talk(2000 + n) for n in range(4)), denied, summary=denied)
    assert (events[-1].result.error.code, len(server.requests)) == ("auth", 6)
    assert notices(events, "no_notes") and "No notes could be made" in capsule(server)


def test_a_resumed_session_continues_from_its_checkpoint_and_can_still_recall(play, server):
    first = play(call("emit", size=300, seed=7), *(talk(2000 + n) for n in range(4)), "Done.")
    before = server.completions[-1].raw
    line = emit(300, 7).splitlines()[2]
    play(call("recall", query=line[:30].upper()), "Again.", session=first[-1].result.session_id)
    assert server.completions[-2].raw.startswith(before.removesuffix(b"]}"))
    assert line in server.tool_results()[-1].splitlines()


def test_recall_pages_through_a_long_message_in_a_session_that_is_not_saved(play, server):
    def follow(body):
        return call("recall", query=re.search(r"#3:\d+", chat.tool_results(body)[-1])[0])

    task = "".join(f"line {n}\n" for n in range(1800))
    script = [
        talk(2000),
        talk(2001),
        call("recall", query="#3"),
        follow,
        call("recall", query="zzz"),
    ]
    events = play(*script, "Done.", prompt=task, save=False)
    first, second, nothing = [
        e.text for e in of_type(events, "tool_finished") if e.name == "recall"
    ]
    assert first.partition("\n")[2].rpartition("\n[For")[0] + second.partition("\n")[2] == task
    assert nothing.startswith("Nothing")


@pytest.mark.parametrize(
    ("overrides", "rule"),
    [
        (
            window(65_536, keepRecentTokens=60_000),
            "keepRecentTokens (60000) must be < hard limit (49152)",
        ),
        (window(safetyReserveTokens=-1), "safetyReserveTokens (-1) must be >= 0"),
        ({"contextWindow": 0}, "contextWindow (0) must be > 0"),
        ({"maxOutputTokens": -5}, "maxOutputTokens (-5) must be > 0"),
        (
            window(8000, safetyReserveTokens=4000) | {"maxOutputTokens": 4000},
            "maxOutputTokens (4000) + safetyReserveTokens (4000) must be < contextWindow (8000)",
        ),
        (
            window(8000, safetyReserveTokens=4000) | {"maxCompletionTokens": 4000},
            "maxCompletionTokens (4000) + safetyReserveTokens (4000)",
        ),
    ],
)
def test_values_that_break_a_rule_disable_compaction(soba, overrides, rule):
    events = soba.events("Hi.", overrides=overrides)
    (warning,) = notices(events, "compaction_disabled")
    assert warning.startswith("Compaction disabled: config validation failed: ") and rule in warning
    assert events[-1].result.status == "completed"


def test_the_servers_own_compaction():
    seen = []
    with ModelServer(responses) as server:
        compacted = Turn("Still here.", [call("search")], compacts=True, input_tokens=199_000)
        server.play(call("search", glob="old"), compacted, call("search", glob="new"), "Done.")
        overrides = defining(server.provider(), compactThresholdTokens=5000)
        result = api.run(CONSTRAINT, overrides=overrides, on_event=seen.append)
    assert result.status == "completed" and triggers(seen) == [("server", "capsule")]
    responses.check_types(server.last)
    assert server.last["context_management"] == [{"type": "compaction", "compact_threshold": 5000}]
    assert server.last["input"][0]["encrypted_content"].startswith("compacted-")
    assert "old" not in json.dumps(server.last["input"])
    with ModelServer() as other:  # which cannot read that item, and so gets a capsule
        other.play("Hi.")
        api.run("More", overrides=defining(other.provider()), session=result.session_id)
    assert CONSTRAINT in capsule(other)


@pytest.mark.parametrize(("threshold", "asked"), [(500, [True, False, False]), (None, [False] * 2)])
def test_server_compaction_that_is_refused_or_turned_off(threshold, asked):
    with ModelServer(responses) as server:
        server.play(call("search"), "Done.")
        api.run("task", overrides=defining(server.provider(), compactThresholdTokens=threshold))
    assert ["context_management" in body for body in server.requests] == asked


def test_the_task_in_progress_stays_whole(play, server):
    task = "".join(
        f"Rule {n}: keep this exactly as it is written, whatever else.\n" for n in range(170)
    )
    events = play(*(talk(1000 + n) for n in range(12)), "Done.", prompt=task)
    assert len(triggers(events)) > 1 and task in capsule(server)


def test_the_words_that_refused_a_call_outlast_it(play, server):
    play(
        call("bash", command="rm calc.py"),
        *(talk(2001 + n) for n in range(4)),
        "Done.",
        prompt="Tidy up",
        overrides={"permissions": "ask"},
        approve=lambda request: (
            request.tool != "bash" or Decision(False, reason="The user said: never delete calc.py")
        ),
    )
    assert "never delete calc.py\n</user>\n<user>\nTidy up\n</user>" in capsule(server)


def test_refusals_do_not_push_the_first_task_out(play, server):
    words = (f"The user said: not this, {n}. " + "Really. " * 40 for n in range(12))
    session = play(
        *(call("bash", command=f"rm {n}") for n in range(12)),
        "Done.",
        prompt="Port the parser. " + "Carefully. " * 30,
        overrides={"permissions": "ask"},
        approve=lambda request: Decision(False, reason=next(words)),
    )[-1].result.session_id
    for n in range(12):
        play("Done.", prompt=f"Step {n}. " + "Quickly. " * 150, session=session)
    play(*(talk(2001 + n) for n in range(4)), "Done.", prompt="Finish", session=session)
    assert "(in part" in capsule(server) and "Port the parser." in capsule(server)


def test_a_task_that_was_cut_short_is_not_marked_as_answered(play, server):
    session = play(talk(2000), prompt="Migrate", overrides={"maxTurns": 1})[-1].result.session_id
    play("Three.", prompt="How many?", session=session)
    play(*(talk(2001 + n) for n in range(4)), "Done.", prompt="Go on", session=session)
    assert "<user>\nMigrate" in capsule(server) and "<user answered>\nHow many?" in capsule(server)


def test_a_window_that_a_refusal_names_is_kept_to(play, server):
    server.window = 8192
    events = play(*(call("emit", size=3000, seed=n) for n in range(10)), "Done.", size=32_768)
    assert (events[-1].result.status, len(server.rejections)) == ("completed", 1)


@pytest.mark.slow
def test_a_read_counts_for_write_after_compaction_until_the_session_is_resumed(play, workspace):
    for name in "ab":
        (workspace / name).write_text("old")
    reads = [call("read", path=name) for name in "ab"]
    writes = [call("write", path=name, content="new") for name in "ab"]
    events = play(reads, *(talk(3000 + n) for n in range(8)), writes[0], "Done.")
    assert triggers(events) and events[-1].result.changed == ("a",)
    resumed = play(writes[1], "Done.", session=events[-1].result.session_id)
    assert "Read it first" in of_type(resumed, "tool_finished")[0].text
