"""The questions that a run puts to its machine's owner, in Chromium."""

import os
import re

import pytest
from playwright.sync_api import expect

from support import claude_code
from support.browser import MARKUP, PHONE, check_page
from support.hub import Hub, Machine, until
from support.pages import Dictation, await_updates, open_run, run_to_end
from support.script import Turn, bash
from support.servers import free_port
from support.stand_in_worker import StandInWorker
from support.tls_proxy import TlsProxy

pytestmark = pytest.mark.slow


def allow_button(page):
    return page.get_by_role("button", name="Allow once")


def test_on_a_phone_a_question_is_in_view_and_announced(new_page, app, asking_machine):
    model = asking_machine.pair(app, "--name", "Ann's laptop").server
    model.play(
        Turn("A line.\n\n" * 60, [bash(f"touch a # {MARKUP}\u202e\xad\U000e0041")]), "Left alone."
    )
    run = app.start("Tidy up").json()["id"]
    until(lambda: app.state(run)["waiting_for"] == "approval")
    page = new_page(viewport=PHONE, has_touch=True, is_mobile=True)
    page.goto(app.link()["url"])
    for path in ("/", "/machines", f"/runs/{run}"):
        page.goto(app.hub.url + path)
        expect(allow_button(page)).to_be_in_viewport(ratio=1)
        expect(page.locator("#question").get_by_role("alert")).to_contain_text("A question waits")
        assert page.title().startswith("(1) ")
    expect(page.locator(".question pre")).to_have_text(f"touch a # {MARKUP}\\u202e\\xad\\U000e0041")
    expect(page.locator(".question")).to_contain_text("On Ann's laptop, for Tidy up")
    check_page(page, "question")

    page.get_by_label("If not, why").fill("not that file")
    page.get_by_role("button", name="Deny").tap()
    expect(page.get_by_text("Left alone.")).to_be_visible()
    expect(page.locator(".call .badge")).to_have_text("denied")
    assert "The user said: not that file" in model.tool_results()[0]
    assert os.listdir(asking_machine.folder) == [] and not page.title().startswith("(")


@pytest.mark.parametrize("script", [True, False], ids=["script", "no-script"])
def test_a_double_click_allows_once_and_shows_no_error(new_page, app, asking_machine, script):
    asking_machine.pair(app).server.play(bash("touch first"), bash("touch second"))
    run = app.start().json()["id"]
    until(lambda: app.state(run)["waiting_for"] == "approval")
    open_run(page := new_page(java_script_enabled=script), app, run)
    fields = page.locator(".question input[name][type=hidden]").all()
    form = {one.get_attribute("name"): one.get_attribute("value") for one in fields}
    address = f"{page.url}/answer"
    assert page.request.post(address, form=form | {"token": "", "answer": "allow"}).status == 403

    allow_button(page).dblclick()
    expect(page.locator("#notice")).to_have_text(re.compile("Allowed once|answered already"))
    expect(page.locator("h1")).to_contain_text("Run")
    until(lambda: len(asking_machine.server.requests) == 2 and app.state(run)["waiting_for"])
    again = page.request.post(address, form=form | {"answer": "allow"})
    assert again.ok and "answered already" in again.text()
    assert os.listdir(asking_machine.folder) == ["first"]


def test_a_question_never_changes_under_the_pointer(page, app, asking_machine):
    asking_machine.pair(app).server.play(bash("touch meant"), bash("touch other"), "Done.")
    page.goto(app.link()["url"])
    first, card = app.start("First task").json()["id"], page.locator(".question")
    card.get_by_label("If not, why").fill("half a reason")
    app.start("Second task")
    expect(page.get_by_role("link", name="Runs 2 waiting")).to_be_visible()
    expect(card.get_by_label("If not, why")).to_have_value("half a reason")
    expect(card.get_by_label("If not, why")).to_be_focused()
    check_page(page, "overview")

    allow_button(page).hover()
    app.http.post(f"/v1/runs/{first}/cancel")
    expect(card).to_contain_class("gone")
    page.mouse.down()
    page.mouse.up()
    await_updates(page)
    expect(card).to_contain_text("touch meant")
    page.mouse.move(0, 0)
    expect(card.locator("pre")).to_have_text("touch other")
    expect(card.get_by_label("If not, why")).to_have_value("")
    assert os.listdir(asking_machine.folder) == []


def test_answering_by_keyboard_while_text_streams(page, app, asking_machine):
    model = asking_machine.pair(app).server
    model.play(reply := Dictation(), bash("touch made"), "Done.")
    open_run(page, app, app.start("Talk").json()["id"])
    reply.say("Talking")
    expect(page.get_by_text("Talking")).to_be_visible()
    app.start("Make a file")
    expect(page.get_by_role("link", name="Runs 1 waiting")).to_be_visible()
    expect(page.locator(".question")).to_have_count(0)  # it is another run's

    page.get_by_role("link", name="Runs 1 waiting").press("Enter")
    expect(allow_button(page)).to_be_enabled()
    for key in ("Tab", "Enter"):  # the link that skips to the question
        page.keyboard.press(key)
    while not allow_button(page).evaluate("(element) => element === document.activeElement"):
        reply.say(" more")
        page.keyboard.press("Tab")
    await_updates(page)
    page.keyboard.press("Enter")
    expect(page.locator("#ended")).to_contain_text("Make a file")
    expect(page.locator("#question")).to_be_focused()
    assert os.listdir(asking_machine.folder) == ["made"]
    reply.end()


def test_an_unanswered_question_is_denied(page, app, asking_machine):
    asking_machine.variables["SOBA_QUESTION_SECONDS"] = "1"
    asking_machine.pair(app).server.play(bash("touch x"), "Left alone.")
    open_run(page, app, run_to_end(app)["id"])
    expect(page.locator(".call")).to_contain_text("denied")
    expect(page.locator(".output")).to_contain_text("did not answer in time")


def test_a_real_claude_codes_question(page, app, tmp_path, monkeypatch):
    with claude_code.Harness(monkeypatch) as claude:
        with Machine(tmp_path / "machine", permissions="ask") as machine:
            machine.pair(app, "--runtime", "claude-code", "--monthly-budget", 5)
            (notes := machine.folder / "notes.txt").write_text("teh end\n")
            claude.play(claude.edit(notes, "teh", "the"), "Fixed the **typo**.")
            run = app.start("Fix the typo", accept=["own-key"]).json()["id"]
            open_run(page, app, run)
            expect(page.locator(".question .added")).to_have_text("+the end")
            expect(page.locator("#facts")).to_contain_text("claude-code")
            check_page(page, "claude-code")
            assert notes.read_text() == "teh end\n"
            allow_button(page).click()
            expect(page.locator(".markdown strong")).to_have_text("typo")
            expect(page.locator("#receipt")).to_contain_text("notes.txt")
        assert notes.read_text() == "the end\n"


def test_two_replicas_on_postgresql_behind_tls(new_page, tmp_path, cluster, asking_machine):
    proxy, shared = (
        TlsProxy(trusted := tmp_path / "ca.pem"),
        (cluster[0].database(), cluster[1].url),
    )
    with Hub(tmp_path / "one", *shared) as one, Hub(tmp_path / "two", *shared) as two:
        for hub in (one, two):
            hub.port = hub_port = free_port()
            hub.start("--url", proxy.url)
            hub.port, hub.url = hub_port, f"http://127.0.0.1:{hub_port}"
        app = one.app()
        proxy.port = one.port
        page = new_page(ignore_https_errors=True)
        page.goto(app.link()["url"])
        assert {cookie["secure"] for cookie in page.context.cookies()} == {True}
        _, _, url, code = page.locator("#connect-command .copyable code").inner_text().split()
        assert url == proxy.url and url.startswith("https:")
        asking_machine.variables["SSL_CERT_FILE"] = str(trusted)
        asking_machine.command("soba-worker", "pair", url, code)
        asking_machine.start()
        expect(page.locator(".machine .badge").first).to_have_text("online")
        proxy.port = two.port  # for a new profile, and not for the machine, which stays connected
        page = new_page(ignore_https_errors=True, storage_state=page.context.storage_state())

        page.goto(proxy.url)
        page.get_by_role("link", name="lab").click()
        page.get_by_label("Change the default model").select_option("other")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#default")).to_have_text("other")
        asking_machine.server.play(bash("touch made"), reply := Dictation())
        page.goto(f"{proxy.url}/runs/{app.start().json()['id']}")
        allow_button(page).click()
        reply.say("One")
        expect(page.locator(".markdown")).to_have_text("One")
        proxy.port = one.port
        two.kill()
        reply.say(", two.")
        reply.end()
        expect(page.locator(".markdown")).to_have_text("One, two.")
        expect(page.locator("#receipt")).to_contain_text("made")
        expect(page.locator("#stale")).to_be_empty()


def ask(worker, call_id, tool, subject):
    request = {"tool": tool, "kind": "tool", "subject": subject, "reason": "It asks.", "scope": ""}
    worker.send({"type": "approval_requested", "call_id": call_id, "request": request})


def test_a_question_names_its_tool_and_says_how_long_it_is(new_page, hub, app):
    with StandInWorker(app, "ann") as worker:
        open_run(page := new_page(viewport=PHONE), app, worker.start_run(hub))
        ask(worker, "a", "mcp__mail__delete_all", "ls" + "\n" * 40 + "the hidden end")
        expect(page.locator(".question")).to_contain_text("mcp__mail__delete_all 41 lines")
        expect(page.locator("#question-alert")).to_contain_text("mcp__mail__delete_all")
        check_page(page, "long-question")


def test_without_the_script_a_new_question_ignores_the_pointer(new_page, hub, app):
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        ask(worker, "a", "bash", "ls")
        page = new_page(java_script_enabled=False)
        clock = page.context.new_cdp_session(page)
        clock.send("Animation.enable")
        clock.send("Animation.setPlaybackRate", {"playbackRate": 0})
        open_run(page, app, run)
        expect(allow_button(page)).to_have_css("pointer-events", "none")
        clock.send("Animation.setPlaybackRate", {"playbackRate": 1})
        expect(allow_button(page)).to_have_css("pointer-events", "auto")
