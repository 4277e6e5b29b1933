"""A run's page, in Chromium."""

import pytest
from playwright.sync_api import expect

from support import claude_code, codex
from support.browser import MARKUP, PHONE, check_page
from support.hub import Machine, until
from support.pages import Dictation, append_events, await_updates, open_run, run_to_end
from support.script import Turn, bash, call
from support.stand_in_worker import FINISHED, StandInWorker, deltas
from support.subagents import task

pytestmark = pytest.mark.slow

SELECT_START = """(element) => getSelection().setBaseAndExtent(
    element.firstChild, 0, element.firstChild, 9)"""


def outcomes(page):
    return page.locator(".call > summary .badge")


def test_focus_selection_and_clicks_survive_while_text_streams(page, app, machine):
    machine.pair(app).server.play(bash("echo listed"), reply := Dictation())
    open_run(page, app, app.start().json()["id"])
    reply.say("The start of")
    text = page.locator(".markdown p")
    expect(text).to_have_text("The start of")

    summary, output = page.locator(".call > summary"), page.locator(".output")
    while not summary.evaluate("(element) => element === document.activeElement"):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    text.evaluate(SELECT_START)
    reply.say(" a **long")
    expect(text).to_contain_text("long")
    reply.say("** answer.\n\nMore.")
    expect(text).to_have_count(2)
    expect(summary).to_be_focused()
    expect(output).to_be_hidden()
    assert page.evaluate("getSelection().toString()") == "The start"

    for number in range(4):  # each press lasts for a whole update
        summary.hover()
        page.mouse.down()
        reply.say(f" word{number}")
        await_updates(page, 1)
        page.mouse.up()
        expect(output).to_be_visible(visible=number % 2 == 0)

    text.first.evaluate(SELECT_START)
    reply.end()
    expect(page.locator("#state")).to_have_text("completed")
    assert page.evaluate("getSelection().toString()") == "The start"


def test_cancelling_by_keyboard_keeps_the_text_and_the_output(page, app, machine):
    machine.pair(app, "--name", "Ann's laptop").server.play(
        Turn("Half of an ans", ending="hang"), bash("printf '10%%\\r90%%\\nworking\\n'; sleep 100")
    )
    for kept in (".markdown", ".output"):
        open_run(page, app, app.start().json()["id"])
        expected = "Half of an ans" if kept == ".markdown" else "90% working"
        expect(page.locator(kept)).to_have_text(expected)
        expect(page.locator("#machine")).to_have_text("on Ann's laptop online")
        check_page(page, f"running{kept}")
        page.get_by_role("button", name="Cancel").focus()
        await_updates(page)
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("cancelled")
        expect(page.locator("#run-bar")).to_be_focused()
        for _ in ("as it was updated", "as it loads"):
            expect(page.locator(kept)).to_contain_text(expected)
            expect(page.locator("#steps > li")).to_contain_text(["interrupted"])
            expect(page.locator("#steps > li")).to_have_count(1)
            expect(page.locator(".badge", has_text="running")).to_have_count(0)
            page.reload()


def test_a_cancel_during_one_of_the_apps_tools_shows_it_as_interrupted(page, app, machine):
    machine.pair(app).server.play(call("lookup"))
    open_run(page, app, app.start(tools=[{"name": "lookup"}]).json()["id"])
    expect(page.locator("#waiting")).to_have_text("Waiting for one of the app's tools.")
    page.get_by_role("button", name="Cancel").click()
    expect(outcomes(page)).to_have_text(["interrupted"])


def test_a_retry_voids_the_text_so_far(page, app, machine):
    machine.pair(app).server.play(first := Dictation(), "The real answer.")
    open_run(page, app, app.start().json()["id"])
    first.say("A false start")
    expect(page.locator(".markdown")).to_have_text("A false start")
    first.break_off()
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.locator(".markdown")).to_have_text(["The real answer."])


def test_markdown_and_diffs_are_rendered_safely(page, app, tmp_path):
    answer = f"""# Done\n\nI **fixed** `total`: {MARKUP}\n
| File | Lines |\n|---|--:|\n| cart.py | 2 |\n
[docs](https://example.com/a) [bad](javascript:alert(1)) [file](/sign-out) ![pic](https://example.com/p.png)
\n```diff\n-was\n+is\n```\nright\u202e&#x202E;left"""
    with Machine(tmp_path / "machine", denyCommands=["rm"]) as machine:
        (machine.pair(app).folder / "cart.py").write_text(f"stale\n{MARKUP}\n")
        machine.server.play(
            call("read", path="cart.py"),
            call("edit", path="cart.py", old="stale", new="new"),
            [bash("rm cart.py"), bash("exit 3")],
            answer,
        )
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        open_run(page, app, app.start(MARKUP).json()["id"])
        expect(page.locator("#receipt")).to_contain_text("cart.py")

    expect(outcomes(page)).to_have_text(["done", "done", "denied", "failed"])
    expect(page.locator(".call > summary").last).to_contain_text("exit 3")
    shown = page.locator(".markdown")
    expect(shown.get_by_role("heading")).to_have_text("Done")
    expect(shown.locator("strong")).to_have_text("fixed")
    expect(shown.get_by_role("cell")).to_have_text(["cart.py", "2"])
    expect(shown.get_by_role("link")).to_have_text(["docs", "pic"])
    expect(shown).to_contain_text(MARKUP)
    expect(shown).to_contain_text("rightleft")
    expect(shown.locator("pre")).to_have_text("-was +is")
    expect(page.locator(".added")).to_have_text(["+new", "+is"])
    colour = "(element) => getComputedStyle(element).backgroundColor"
    lines = (page.locator(f".call .{kind}").first for kind in ("added", "removed", "context"))
    assert len({line.evaluate(colour) for line in lines}) == 3
    check_page(page, "run")
    assert all(url.startswith(app.hub.url) for url in requested)


def test_whatever_is_cut_is_marked_and_can_be_opened_whole(page, app, machine):
    command = "true " + "x" * 300 + " end-of-command"
    content, answer = (
        "a line of text\n" * 2000 + "end-of-file\n",
        "word " * 11_000 + "end-of-answer",
    )
    machine.pair(app).server.play(bash(command), call("write", path="a", content=content), answer)
    open_run(page, app, app.start("long " * 5000 + "end-of-prompt").json()["id"])
    expect(page.locator("#state")).to_have_text("completed")

    expect(page.locator(".call > summary").first).to_contain_text("x…")
    page.get_by_text("The whole command").click()
    expect(page.get_by_text(command, exact=True)).to_be_visible()
    expect(page.locator(".cut").last).to_contain_text("The last 5,013 characters are not shown")
    links = page.get_by_role("link", name="Open the whole text").all()
    wholes = [page.request.get(link.evaluate("(link) => link.href")) for link in links]
    assert [whole.text().split()[-1] for whole in wholes] == [
        *("end-of-prompt", "+end-of-file", "end-of-answer")
    ]
    assert {whole.headers["content-type"] for whole in wholes} == {"text/plain; charset=utf-8"}


def test_a_lost_machine_is_named_and_its_receipt_is_incomplete(page, hub, app, machine):
    machine.pair(app, "--name", "Ann's laptop").server.play(bash("echo begun; sleep 15"))
    open_run(page, app, app.start().json()["id"])
    expect(page.locator(".output")).to_have_text("begun")
    machine.kill()
    expect(page.locator("#waiting")).to_contain_text("Ann's laptop is offline")
    hub.kill()
    hub.start("--grace-seconds", "1")
    expect(page.locator("#receipt h2")).to_have_text("Receipt incomplete")
    expect(page.locator("#receipt")).to_contain_text("Changedunknown")
    expect(outcomes(page)).to_have_text(["result unknown"])
    expect(page.locator(".output")).to_have_text("begun")
    check_page(page, "lost")

    app.http.delete(f"/v1/machines/{machine.id}")
    expect(page.locator("#machine")).to_have_text("on a revoked machine")
    hub.kill()
    expect(page.locator("#stale")).to_contain_text("The hub does not answer")
    check_page(page, "stale")


@pytest.mark.parametrize("storage", ["sqlite", "postgresql"], indirect=True)
def test_a_long_run_loads_in_parts_and_an_erased_one_leaves_the_page(page, app, machine):
    machine.pair(app).server.play("The start.")
    run = run_to_end(app, "A secret task")["id"]
    messages = [{"type": "message", "text": f"Step {n}."} for n in range(350)]
    append_events(app, run, [*messages, *deltas(*["filler "] * 2500)])
    open_run(page, app, run)
    steps = page.locator("#steps > li")
    expect(steps.last).to_contain_text("filler")
    expect(steps.first).to_have_text("Step 250.")
    with page.expect_response(page.url) as update:
        pass
    assert "Step 349" not in update.value.text() and 'class="text"' not in update.value.text()
    expect(page.locator("#prompt")).to_have_text("A secret task")

    page.get_by_role("link", name="Read it from the start").click()
    expect(steps).to_have_count(352)
    expect(steps.first).to_have_text("The start.")
    app.http.delete(f"/v1/runs/{run}")
    expect(page.locator("#deleted")).to_be_visible()
    expect(steps).to_have_count(0)
    assert "secret" not in page.content() and b"secret task" not in app.hub.stored()


def test_the_page_follows_the_end_until_the_reader_scrolls_away(new_page, app, machine):
    machine.pair(app).server.play(reply := Dictation())
    open_run(page := new_page(viewport=PHONE), app, app.start().json()["id"])
    reply.say("A line.\n\n" * 40 + "First end.\n\n")
    expect(page.get_by_text("First end.")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Cancel")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 300)")
    reply.say("A line.\n\n" * 40 + "Second end.")
    expect(page.get_by_text("Second end.")).to_be_attached()
    assert page.evaluate("scrollY") == 300
    reply.end()


def test_events_that_make_no_sense_do_not_break_the_page(page, hub, app):
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        worker.send(
            {"type": "tool_started", "call_id": "a", "name": "bash", "arguments": []},
            {"type": "tool_finished", "call_id": "b", "name": MARKUP, "text": "orphan"},
            {"type": "message", "text": 5},
            {"type": "approval_requested", "call_id": "c", "request": None},
            {"type": "plan", "steps": [{"text": MARKUP, "status": "done"}]},
            {"type": "message", "text": "> " * 5000 + "[" * 5000},
            {"type": "message", "text": "The end."},
        )
        open_run(page, app, run)
        expect(page.locator("#steps > li").last).to_have_text("The end.")
        worker.send(FINISHED)
        until(lambda: app.state(run)["result"])
    expect(page.locator("#state")).to_have_text("completed")
    check_page(page, "odd")


def test_what_a_run_writes_makes_only_a_page_of_bounded_size(page, hub, app):
    padded_table = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 320 + "\n"
    changed = [f"file{n}" for n in range(5000)]
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        worker.send(*[{"type": "message", "text": padded_table * 30}] * 5)
        worker.send({**FINISHED, "result": {"status": "completed", "changed": changed}})
    open_run(page, app, run)
    assert page.request.get(page.url).text().count('class="markdown"') == 2
    expect(page.locator(".markdown")).to_have_count(5)
    expect(page.locator("td")).to_have_count(0)
    expect(page.locator("#receipt")).to_contain_text("file99, and 4,900 more")


def test_parallel_calls_end_in_any_order_and_a_late_receipt_is_shown(page, hub, app):
    def event(kind, name, **fields):
        return {"type": f"tool_{kind}", "call_id": name, "name": "bash", **fields}

    with StandInWorker(app, "ann") as worker:
        open_run(page, app, worker.start_run(hub))
        worker.send(*(event("started", name, arguments={"command": name}) for name in "abc"))
        expect(outcomes(page)).to_have_text(["running"] * 3)
        worker.send(event("finished", "b", text="Of b"), event("output", "a", text="Of a"))
        expect(outcomes(page)).to_have_text(["running", "done", "running"])
        worker.send(event("finished", "a", text="All of a", is_error=True))
        expect(page.locator(".output")).to_have_text(["All of a", "Of b"])
        hub.kill()
        hub.start("--grace-seconds", "1")
        expect(page.locator("#receipt")).to_contain_text("completed if the machine comes back")
        expect(outcomes(page)).to_have_text(["failed", "done", "result unknown"])
        worker.connect(hub)
        worker.send({**FINISHED, "result": {"status": "completed", "changed": ["late.txt"]}})
        expect(page.locator("#receipt")).to_contain_text("late.txt")
        expect(page.locator("#receipt h2")).to_have_text("Receipt")


def test_a_hosted_run_that_waits_for_an_apps_tool(page, hub, server):
    app = hub.app("Shop", "--monthly-budget", 1)
    server.play(Turn("Looking.", [call("stock", item="tea")]), "There are **3**.")
    tool = {"name": "stock", "description": "Counts.", "parameters": {"type": "object"}}
    open_run(page, app, run := app.start(accept=["hosted"], tools=[tool]).json()["id"])
    expect(page.locator("#waiting")).to_have_text("Waiting for one of the app's tools.")
    expect(page.locator("#machine")).to_have_text("on the hub")
    result = {"call_id": app.state(run)["pending_calls"][0]["call_id"], "text": "3"}
    assert app.http.post(f"/v1/runs/{run}/tool-results", json=result).is_success
    expect(page.locator(".markdown")).to_have_text(["Looking.", "There are 3."])
    expect(outcomes(page)).to_have_text(["done"])


@pytest.mark.parametrize("agent", [claude_code, codex], ids=["claude-code", "codex"])
def test_a_real_agents_steps(page, app, tmp_path, monkeypatch, agent):
    with (
        agent.Harness(monkeypatch) as harness,
        Machine(tmp_path / "machine", permissions="ask") as machine,
    ):
        if agent is codex:
            harness.config = machine.home / ".codex/config.toml"
            harness.configure()
        machine.pair(app, "--runtime", harness.runtime, "--monthly-budget", 5)
        (notes := machine.folder / "notes.txt").write_text("teh end\n")
        harness.play(  # a grant allows no command outside Soba's sandbox
            Turn("First this.", [harness.shell("touch denied")]),
            harness.edit(notes, "teh end", "the end"),
            Turn("Then this.", [harness.shell("touch denied")]),
            harness.edit(notes, "the end", "cancelled"),
        )
        open_run(page, app, app.start(accept=["own-key"], runtimes=[harness.runtime]).json()["id"])
        question = page.locator(".question")
        expect(question.locator(".added")).to_have_text("+the end")
        question.get_by_role("button", name="Allow once").click()
        expect(question.locator(".added")).to_have_text("+cancelled")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#state")).to_have_text("cancelled")
        expect(page.locator(".markdown")).to_have_text(["First this.", "Then this."])
        expect(page.locator(".call .added")).to_have_text("+the end")
        expect(outcomes(page).first).to_have_text("denied")
        expect(outcomes(page).last).to_have_text("skipped")
        expect(question).to_have_count(0)


def test_a_subagents_steps_and_each_runtime_are_shown_as_text(page, app, machine):
    machine.pair(app, "--runtime", "lab", "--runtime", "paid", "--monthly-budget", 1)
    child = bash(f"touch made; echo '{MARKUP}'"), "The child's answer."
    machine.server.play(*["Done."] * 3, task(MARKUP), *child, "Done.")
    request = {"accept": ["local", "own-key"], "handoff": True, "check": "test -f made"}
    open_run(page, app, app.start(**request).json()["id"])
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.locator("#receipt")).to_contain_text("(local): did not pass the check, $0.00")
    expect(page.locator("#receipt")).to_contain_text("Runtime paid/scripted (own-key): completed")
    delegated = page.locator(".call", has_text=f"general: {MARKUP}")
    delegated.evaluate("(element) => element.open = true")
    for text in ("● bash touch made", f"│ {MARKUP}", "The child's answer."):
        expect(delegated.locator(".output")).to_contain_text(text)
    check_page(page, "subagent")
