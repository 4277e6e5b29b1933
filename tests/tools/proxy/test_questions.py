"""Asking about a host that is not listed, while its command waits."""

import asyncio
import json
import os

import psutil
import pytest

from soba import Decision, open_session
from soba.config.loader import load
from soba.engine.tool_pipeline import ToolHooks
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support.command import cli, configure, notices, of_type
from support.hosts import ADDRESS, allowing
from support.sandbox import eventually
from support.script import bash


def answering(*decisions):
    """An approver that gives these answers in turn, and keeps the requests in `.asked`."""

    async def approve(request):
        approve.asked.append(request)
        return decisions[len(approve.asked) - 1]

    approve.asked = []
    return approve


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_one_answer_covers_all_of_a_commands_connections_and_no_others(soba, web):
    fetch = f"for n in 1 2 3 4 5; do curl -sf http://{web.entry}/page & done; wait"
    approve = answering(Decision(True), Decision(False, user_message="Use the mirror"))
    allowed, denied = soba.use(bash(fetch), bash(f"{fetch}; {fetch}"), approve=approve)
    assert allowed == "the page\n" * 5 and len(web.requests) == 5
    assert denied.count("The user said: Use the mirror") == 1
    first, _ = approve.asked
    assert (first.tool, first.kind, first.host) == ("bash", "command", web.entry)
    assert first.can_save and first.scope == f"connections to {web.entry}"
    assert "`for n in 1 2" in first.reason


def test_an_approver_that_refuses_commands_keeps_them_off_the_network(soba, web):
    command, asked = f"curl -sf http://{web.entry}/page", []

    def approve(request):
        asked.append(request.subject)
        return request.kind != "command"

    [result] = soba.use(bash(command), approve=approve)
    assert "was refused" in result and not web.requests and asked == [command]


@pytest.mark.parametrize("save", [False, True])
def test_an_answer_for_the_session_or_for_always(soba, web, save):
    path = configure(network={"allow": ["example.com"], "publish": [3000]}, theme="paper")
    fetch = f"curl -sS http://{web.entry}/page"
    approve = answering(Decision(True, remember=not save, save=save))
    results = soba.use(bash(fetch), bash(f"{fetch} "), approve=approve, **allowing("flag.test"))
    assert results == ["the page\n"] * 2 and len(approve.asked) == 1
    allow = ["example.com", web.entry] if save else ["example.com"]
    assert json.loads(path.read_text()) == {
        "network": {"allow": allow, "publish": [3000]},
        "theme": "paper",
    }


def test_a_question_says_when_a_lasting_answer_covers_every_port(soba):
    approve = answering(Decision(True), Decision(False), Decision(True, remember=True))
    fetch = "curl -s https://gone.test/ http://gone.test/ https://gone.test:8443/"
    soba.use(bash(fetch), bash(f"{fetch} "), approve=approve)
    site = ("gone.test:443", "connections to gone.test on any port")
    port = ("gone.test:8443", "connections to gone.test:8443")
    assert [(one.host, one.scope) for one in approve.asked] == [site, port, site]


def test_an_answer_that_cannot_be_saved_still_holds_for_the_session(soba, web):
    path = configure()

    def approve(request):
        path.write_text("{broken")
        return Decision(True, save=True)

    fetch = f"curl -sS http://{web.entry}/page"
    events = soba.events(bash(fetch), bash(f"{fetch} "), "Done.", approve=approve)
    assert len(web.requests) == 2 and len(of_type(events, "approval_requested")) == 1
    assert "only for this session" in notices(events, "approval_not_saved")[0]
    assert path.read_text() == "{broken"


def test_approving_a_name_does_not_approve_its_local_address(soba, web):
    fetch = bash(f"curl -sS http://www.example.test:{web.port}/page")
    [result] = soba.use(fetch, approve=answering(Decision(True, remember=True)))
    assert "a loopback address" in result and not web.requests


@pytest.mark.slow
def test_the_timeout_does_not_run_during_a_question(soba, web):
    async def approve(request):
        await asyncio.sleep(2.5)
        return True

    fetch = bash(f"curl -sS http://{web.entry}/page; sleep 600", timeout=2)
    [result] = soba.use(fetch, approve=approve)
    assert result.startswith("the page\n[Timed out after 2 s.")


def test_a_question_is_withdrawn_when_its_command_ends(soba, web, workspace):
    async def approve(request):
        (workspace / "asked").touch()
        await asyncio.Event().wait()

    command = f"curl -s http://{web.entry}/page & until [ -e asked ]; do sleep 0.01; done"
    events = soba.events(bash(command), "Done.", approve=approve)
    kinds = [event.type for event in events if event.type.startswith(("approval", "tool_fin"))]
    assert kinds == ["approval_requested", "approval_resolved", "tool_finished"]
    assert soba.server.tool_results() == [
        f"[The command ended before the user answered about {web.entry}.]"
    ]


def test_a_cancel_during_a_question_keeps_the_command_and_its_output(soba, web):
    async def main():
        async def approve(request):
            await until(lambda: of_type(events, "tool_output"))
            session.cancel()
            return True

        async with open_session(**soba.options(approve=approve)) as session:
            return await session.run("Fetch", on_event=events.append)

    events = []
    soba.server.play(bash(f"echo begun; curl -s http://{web.entry}/page"))
    assert asyncio.run(main()).status == "cancelled"
    [finished] = of_type(events, "tool_finished")
    assert finished.interrupted and finished.text.startswith("begun\n")
    assert not web.requests


def test_a_refusal_does_not_keep_the_result_from_the_after_hooks(soba, web):
    async def after(name, arguments, result):
        seen.append(result.effect.command)
        return result

    async def main():
        config = load(overrides=soba.options()["overrides"])
        async with open_local(config, SessionOptions(hooks=ToolHooks(after=[after]))) as session:
            await session.run("Fetch")

    seen, command = [], f"curl -s http://{web.entry}/page"
    soba.server.play(bash(command), "Done.")
    asyncio.run(main())
    assert seen == [command]


def test_a_background_command_between_runs_and_in_a_later_one(soba, web, secure_web, workspace):
    listed, unlisted = f"http://{web.entry}/page", f"https://{secure_web.entry}/page"
    steps = [listed, unlisted, unlisted, listed]
    script = "".join(
        f"until [ -e go{n} ]; do sleep 0.01; done; "
        f"curl -s --cacert authority.pem {url} > out; mv out out{n}; "
        for n, url in enumerate(steps)
    )
    approve, events = answering(Decision(True)), []

    async def step(number):
        (workspace / f"go{number}").touch()
        await until((workspace / f"out{number}").exists)
        return (workspace / f"out{number}").read_text()

    async def main():
        config = load(overrides=soba.options(**allowing(web.entry))["overrides"])
        async with open_local(config, SessionOptions(approve=approve)) as session:
            soba.server.play(bash(script + "sleep 600", background=True), "Started.")
            await session.run("Start it")
            assert await step(0) == "the page\n"
            assert await step(1) == "" and not approve.asked
            assert secure_web.entry in notices(session.take_notices(), "host_refused")[0]
            [log] = (workspace.parent / "tmp").glob("soba-*/background-*")
            assert f"`--allow-host {secure_web.entry}`" in log.read_text()
            assert json.loads(cli("runs", "show", "--json").stdout)["hosts"] == [ADDRESS]

            wait = bash("touch go2; until [ -e out2 ]; do sleep 0.01; done; cat out2")
            soba.server.play(wait, "Done.")
            await session.run("Go on", events.append)
            assert soba.server.tool_results()[-1] == "the page\n" and len(approve.asked) == 1

            session.permissions = "read-only"
            assert "no network in read-only mode" in await step(3)

    asyncio.run(main())
    assert [event.port for event in of_type(events, "host_contacted")] == [secure_web.port]


def test_a_background_commands_question_ends_with_the_run_and_nothing_is_left(soba, web, workspace):
    async def approve(request):
        (workspace / "asked").touch()
        await asyncio.Event().wait()

    def own_sockets():
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        found = {os.readlink(link) for link in links if os.path.lexists(link)}
        machine = {f"/proc/self/fd/{one.fd}" for one in psutil.Process().net_connections("all")}
        known = {os.readlink(link) for link in machine if os.path.lexists(link)}
        return {name for name in found - known if name.startswith("socket:")}

    before = own_sockets()
    events = soba.events(
        bash(f"curl -s http://{web.entry}/page", background=True),
        bash("until [ -e asked ]; do sleep 0.01; done"),
        "Done.",
        approve=approve,
    )
    [resolved] = of_type(events, "approval_resolved")
    assert not resolved.allowed and events[-1].result.status == "completed"
    eventually(lambda: own_sockets() <= before)


def test_a_command_cannot_ask_without_end(soba, lookups):
    approve = answering(*[Decision(False)] * 20)
    [result] = soba.use(bash("curl -s 'https://host[1-30].test/'"), approve=approve)
    assert len(approve.asked) == 20 and not lookups
    assert result.count("was refused.") == 5 and "More connections were refused" in result


def test_a_run_from_a_hub_has_no_proxy_whatever_is_listed(soba, web):
    async def main():
        config = load(overrides=soba.options(**allowing(web.entry))["overrides"])
        options = SessionOptions(access="write", approve=approve)
        async with open_local(config, options) as session:
            await session.run("Fetch")

    approve = answering(Decision(True))
    soba.server.play(bash(f"env | grep -ci _proxy=; curl -s http://{web.entry}/page"), "Done.")
    asyncio.run(main())
    [result] = soba.server.tool_results()
    assert result.startswith("0\n") and "[Exit code 7.]" in result
    assert not web.requests and not approve.asked
