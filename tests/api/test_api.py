import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import soba as api
from support.command import of_type
from support.script import Turn, bash, call

HANG = Turn("Partly", ending="hang")
ASKING = {"permissions": "ask"}


def write(name="a"):
    return call("write", path=name, content="text")


@pytest.fixture
def in_session(soba):
    def run(work, **options):
        async def main():
            async with api.open_session(**soba.options(**options)) as session:
                return await work(session)

        return asyncio.run(main())

    return run


def test_the_public_names():
    assert all(getattr(api, name) for name in api.__all__)
    assert issubclass(api.ConfigError, api.SobaError)
    with pytest.raises(AttributeError):
        api.nothing  # noqa: B018


def test_importing_the_package_loads_no_dependency():
    code = "import soba, sys; print({'msgspec', 'httpx2', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_library_never_prints(soba, capfd):
    result = soba.run(bash("echo out; echo err >&2"), call("nope"), overrides={"mxTurns": 1})
    assert result.status == "failed"
    assert capfd.readouterr() == ("", "")


def test_a_session_holds_its_runs_in_one_conversation(in_session, server):
    async def work(session):
        return await session.run("one"), await session.run("two"), session.status()

    server.play("First.", "Second.")
    first, second, status = in_session(work)
    assert [m["content"] for m in server.last["messages"][1:]] == ["one", "First.", "two"]
    assert first.session_id == second.session_id == status.session_id
    assert (status.running, status.model) == (False, "scripted")
    assert status.usage == first.usage + second.usage


def test_stream(soba, server):
    async def main():
        return [event async for event in api.stream("task", **soba.options())]

    server.play("Hello there.")
    events = asyncio.run(main())
    assert (events[0].type, events[-1].result.text) == ("run_started", "Hello there.")


def test_leaving_a_stream_cancels_its_run_and_frees_the_session(in_session, server):
    async def work(session):
        async for event in session.stream("one"):
            if event.type == "text_delta":
                break
        return await session.run("two")

    server.play(HANG, "Second.")
    assert in_session(work).text == "Second."


def test_a_second_run_during_the_first_is_an_error(in_session, server):
    async def work(session):
        started = asyncio.Event()
        first = asyncio.create_task(session.run("one", on_event=lambda event: started.set()))
        await started.wait()
        assert session.status().running
        with pytest.raises(api.SessionError, match="busy"):
            await session.run("two")
        with pytest.raises(api.SessionError, match="busy"):
            await anext(session.stream("two"))
        threading.Thread(target=session.cancel).start()
        return await first

    server.play(HANG)
    assert in_session(work).status == "cancelled"


def test_cancelling_the_callers_task_still_ends_the_run_in_order(in_session, server):
    seen = []

    async def work(session):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.run("one", on_event=seen.append), 0.5)
        server.script.clear()
        server.play("Second.")
        return await session.run("two")

    server.play(bash("sleep 100"))
    assert in_session(work).text == "Second."
    assert seen[-1].result.status == "cancelled"


def test_a_call_does_not_begin_once_its_announcement_cancels_the_run(in_session, server, workspace):
    async def work(session):
        return await session.run(
            "one", on_event=lambda e: e.type == "tool_started" and session.cancel()
        )

    server.play([write("a"), write("b")])
    assert in_session(work).status == "cancelled"
    assert list(workspace.iterdir()) == []


def test_a_closed_session_refuses_runs(in_session):
    async def work(session):
        return session

    with pytest.raises(api.SessionError, match="closed"):
        asyncio.run(in_session(work).run("late"))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_listeners_exception_cancels_the_run_and_comes_out(soba, asynchronous):
    def listen(event):
        if event.type == "text_delta":
            raise KeyError("mine")

    async def listen_later(event):
        listen(event)

    with pytest.raises(KeyError, match="mine"):
        soba.run(HANG, on_event=listen_later if asynchronous else listen)


def test_bad_usage_raises(soba, workspace):
    async def nested():
        soba.run()

    for attempt, message in [
        (lambda: soba.run(prompt=" "), "empty"),
        (lambda: soba.run(workspace=workspace / "missing"), "not a folder"),
        (lambda: soba.run(overrides={"maxTurns": -1}), "maxTurns"),
        (lambda: soba.run(add_dirs="/srv"), "list"),
        (lambda: api.run("task"), "No model is set up"),
        (lambda: asyncio.run(nested()), "arun"),
    ]:
        with pytest.raises(api.ConfigError, match=message):
            attempt()


def test_with_no_approver_whatever_would_ask_is_denied(soba, workspace):
    events = soba.events(write(), "Done.", overrides=ASKING)
    assert "+text" in of_type(events, "approval_requested")[0].request.diff
    assert of_type(events, "approval_resolved")[0].allowed is False
    assert not (workspace / "a").exists()


async def _yes(request):
    return True


def _broken(request):
    raise ValueError("broken")


@pytest.mark.parametrize(
    ("approve", "allowed"),
    [(lambda request: True, True), (_yes, True), (lambda request: "n", False), (_broken, False)],
)
def test_only_true_allows(soba, workspace, approve, allowed):
    soba.use(write(), overrides=ASKING, approve=approve)
    assert (workspace / "a").exists() == allowed


def test_a_decision_can_give_a_reason_or_be_remembered(soba):
    answers = [api.Decision(False, reason="Use b."), api.Decision(True, remember=True)]
    results = soba.use(*map(write, "abc"), overrides=ASKING, approve=lambda _: answers.pop(0))
    assert "Use b." in results[0]
    assert results[1].startswith("Created b") and results[2].startswith("Created c")


def test_a_session_leaves_no_temp_folder(soba, tmp_path):
    soba.use(bash("echo x > $TMPDIR/left"))
    assert list(Path(tmp_path / "tmp").iterdir()) == []
