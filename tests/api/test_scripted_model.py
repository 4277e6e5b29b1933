"""`soba.testing`, used as an app's own tests use it."""

import asyncio
import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import soba
from soba.testing import Failure, ScriptedModel, ToolCall
from support.command import configure, write_json

HUB = {"hub": "http://127.0.0.1:9", "key": "sk-none", "user": "ann"}


def lookup_order(number: int) -> dict:
    """Find an order."""
    return {"number": number, "state": "shipped"}


@pytest.mark.parametrize("where", [{}, HUB], ids=["local", "hub"])
def test_it_calls_the_real_tools_and_records_the_requests(where):
    events = []
    calls = ["Looking.", ToolCall("lookup_order", number=7), ToolCall("lookup_order", number="x")]
    with ScriptedModel(calls, "It has  shipped.\n", "Unused") as model:
        result = soba.run(
            "Where is 7?", tools=[lookup_order], accept=["hosted"], on_event=events.append, **where
        )
    assert (result.status, result.text, result.cost) == ("completed", "It has  shipped.\n", 0)
    first, second = model.requests
    assert (first.prompt, first.user, model.remaining) == ("Where is 7?", where.get("user"), 1)
    assert first.tools["lookup_order"]["description"] == "Find an order."
    assert (first.tool_results, len(first.messages)) == ([], 1)
    found, refused = second.tool_results
    assert json.loads(found) == {"number": 7, "state": "shipped"} and "number" in refused
    assert [one["role"] for one in second.messages] == ["user", "assistant", "tool", "tool"]
    assert "".join(e.text for e in events if e.type == "text_delta") == f"Looking.{result.text}"
    assert [e.cost_class for e in events if e.type == "routed"] == ["hosted"]
    assert sum(e.type == "tool_requested" for e in events) == (2 if where else 0)


def test_typed_answers_are_sent_as_json():
    class Line(pydantic.BaseModel):
        unit_price: float = pydantic.Field(alias="unitPrice")

    @dataclasses.dataclass
    class Invoice:
        line: Line

    model = ScriptedModel(Invoice(Line(unitPrice=2)), {"total": 1})
    answers = [json.loads(soba.run("Go", model=model).text) for _ in range(2)]
    assert answers == [{"line": {"unitPrice": 2}}, {"total": 1}]


@pytest.mark.parametrize("where", [{}, HUB], ids=["local", "hub"])
def test_failures_end_a_run_and_exceptions_keep_it_from_starting(where):
    with ScriptedModel(soba.NoRuntime([]), Failure("rate_limit", "Slow down.")) as model:
        with pytest.raises(soba.NoRuntime):
            soba.run("Go", **where)
        result = soba.run("Go", accept=["local", "own-key"], handoff=True, **where)
    assert result.status == "failed" and len(model.requests) == 1
    assert (result.error.code, result.error.message) == ("rate_limit", "Slow down.")


def test_a_script_that_runs_out_fails_the_test_even_if_the_app_goes_on():
    with (
        pytest.raises(AssertionError, match=r"request 2 has no reply.*given 1.*tool.*shipped"),
        ScriptedModel(ToolCall("lookup_order", number=7)),
    ):
        result = soba.run("Go", tools=[lookup_order])
    assert result.error.code == "script_exhausted"


def test_an_assertion_in_a_scripted_function_fails_the_test():
    def reply(request):
        assert request.prompt == "Stop", "wrong prompt"

    with pytest.raises(AssertionError, match="wrong prompt"), ScriptedModel(reply):
        soba.run("Go")


@pytest.mark.parametrize(
    "reply", [["a", "b"], [ToolCall("read"), "text"], [], None, ValueError(), Failure, object()]
)
def test_a_malformed_reply_is_refused_at_once(reply):
    with pytest.raises(TypeError):
        ScriptedModel(reply)


def test_it_serves_other_threads_and_the_nearest_model_wins():
    async def echo(request):
        return request.prompt.upper()

    async def own_test(answer):
        with ScriptedModel(answer):
            await asyncio.sleep(0)
            return [event async for event in soba.stream("Go", **HUB)][-1].result.text

    async def side_by_side():
        return await asyncio.gather(own_test("one"), own_test("two"))

    with ScriptedModel(echo, echo) as outer, ThreadPoolExecutor() as pool:
        assert asyncio.run(side_by_side()) == ["one", "two"]
        assert soba.run("Go", model=ScriptedModel("given")).text == "given"
        assert list(pool.map(lambda p: soba.run(p, user=p).text, "ab")) == ["A", "B"]
    assert outer.remaining == 0
    with pytest.raises(soba.ConfigError, match="for a hub"):
        soba.run("Go", user="ann")


def test_a_hubs_session_is_its_users_alone_and_refuses_what_a_hub_does():
    async def steer():
        async with soba.open_session(**HUB) as session:
            session.steer("Stop")

    with ScriptedModel("One.") as model:
        first = soba.run("First", **HUB, model="big")
        model.add("Two.")
        soba.run("Second", **HUB, session=first.session_id)
        with pytest.raises(soba.SessionError):
            soba.run("Second", **HUB | {"user": "bob"}, session=first.session_id)
        with pytest.raises(soba.ConfigError, match="machine owner's"):
            soba.run("Go", **HUB, workspace="/")
        with pytest.raises(soba.ConfigError, match="not through a hub"):
            asyncio.run(steer())
    assert (first.runtime, first.model) == ("scripted", "big")
    assert [one["content"] for one in model.requests[1].messages] == ["First", "One.", "Second"]


@pytest.mark.slow
def test_a_hubs_run_works_in_a_folder_of_its_own(workspace, tmp_path):
    (workspace / "secret.txt").write_text("the developer's")
    (granted := tmp_path / "granted").mkdir()
    write_json(granted / ".soba/config.json", {"permissions": "full"})
    write = ToolCall("write", path="a.txt", content="written")
    peek = ToolCall("read", path=str(workspace / "secret.txt"))
    with ScriptedModel([write, peek], "Done.", ToolCall("read", path="a.txt"), "None.") as model:
        assert soba.run("Go", user="..").changed == ("a.txt",)
        soba.run("Go", user="bob")
    assert "the developer's" not in model.requests[1].tool_results[1]
    assert "written" not in model.requests[3].tool_results[0]
    assert [path.name for path in workspace.iterdir()] == ["secret.txt"]
    soba.run("Go", **HUB, model=ScriptedModel(write, "Done.", folder=granted))
    assert (granted / "a.txt").read_text() == "written"


@pytest.mark.parametrize("setting", ["runtime", "provider", "model"])
def test_no_setting_selects_it(setting):
    model = ScriptedModel("Hello.")
    configure(**{setting: "scripted"})
    with pytest.raises(soba.SobaError):
        soba.run("Go")
    assert model.remaining == 1


PROGRAM = """
import asyncio, os, socket, sys
import soba
from soba.testing import ScriptedModel, ToolCall

def audit(event, arguments):
    is_network = event == "socket.__new__" and arguments[1] in (socket.AF_INET, socket.AF_INET6)
    in_home = event in ("open", "os.mkdir") and "/home/." in str(arguments[0])
    if is_network or event == "socket.connect" or (in_home and ".config/git" not in str(arguments)):
        print(event, arguments)
sys.addaudithook(audit)

async def main():
    async with soba.open_session(model="big", overrides={"runtime": "codex"}) as session:
        assert (await session.run("Write")).changed == ("a.txt",)
        async with session.fork() as fork:
            assert (await fork.run("Again")).text == "Forked."
        assert (await session.rewind()).removed
    await soba.arun("Resume", session=fork.status().session_id)
    await soba.arun("Write", user="ann")

write = ToolCall("write", path="a.txt", content="a")
with ScriptedModel(write, "Done.", "Forked.", "Resumed.", write, "Done.") as model:
    asyncio.run(main())
assert not model.remaining and not any("PERSONAL" in one.system for one in model.requests)
"""


@pytest.mark.slow
def test_it_uses_no_network_and_nothing_of_the_developers(home, tmp_path, monkeypatch):
    skill = "---\nname: mine\ndescription: PERSONAL\n---\nText"
    files = {".soba/config.json": "{", ".soba/credentials.json": "{", ".soba/AGENTS.md": "PERSONAL"}
    for name, text in (files | {".agents/skills/mine/SKILL.md": skill}).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    monkeypatch.setenv("SOBA_PERMISSIONS", "read-only")
    before = sorted(home.rglob("*"))
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert sorted(home.rglob("*")) == before
    assert list((tmp_path / "tmp").iterdir()) == []
