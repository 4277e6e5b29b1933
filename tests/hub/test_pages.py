"""The Soba app and the examples, in Chromium. SOBA_SCREENSHOTS names a folder for pictures."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import msgspec
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect, sync_playwright

from soba.hub import db_engines, tables
from support.hub import Hub, Machine, Party, until
from support.programs import need
from support.script import Turn, bash, call

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
EXAMPLES = Path(__file__).parents[2] / "examples"
PICTURES = os.environ.get("SOBA_SCREENSHOTS")

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # The test's own temp folder has too long a path for Chromium's socket.
        env = os.environ | {"TMPDIR": "/tmp"}
        browser = playwright.chromium.launch(executable_path=need("chromium"), env=env)
        opened, faults = browser.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on(
            "console", lambda line: "Security Policy" in line.text and faults.append(line.text)
        )
        yield opened
        browser.close()
    assert faults == []


@pytest.fixture
def hub(tmp_path, storage):
    with Hub(tmp_path / "hub", **storage) as party:
        yield party.start()


def look(page, name):
    assert page.locator("main b, main img").count() == 0
    for width, scheme in ((375, "dark"), (1100, "light")):
        page.set_viewport_size({"width": width, "height": 760})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if PICTURES:
            page.screenshot(path=f"{PICTURES}/{name}-{width}.png")


def lengthen(app, run, kind, count=2500):
    last = app.state(run)["last_seq"]
    rows = [
        (run, seq, msgspec.json.encode({"type": kind, "text": "filler ", "seq": seq}))
        for seq in range(last + 1, last + count + 1)
    ]
    engine = db_engines.open_engine(app.hub.database or str(app.hub.home / ".soba/hub.db"))
    with engine.begin() as db:
        db.execute(sa.insert(tables.events).values(rows))
        db.execute(tables.runs.update().filter_by(id=run).values(last_seq=last + count))
    engine.dispose()


@pytest.mark.slow
def test_an_owner_and_the_operator(page, hub, tmp_path, monkeypatch):
    app = hub.app()
    monkeypatch.setenv("SOBA_QUESTION_SECONDS", "12")
    with Machine(tmp_path / "machine", permissions="ask") as machine:
        machine.pair(app, "--name", MARKUP)
        link = app.link()["url"]
        response = page.goto(link)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        (cookie,) = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
        assert httpx2.get(link, trust_env=False).status_code == 403
        expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
        page.get_by_text("withheld").click()
        expect(page.get_by_text("--runtime paid")).to_be_visible()

        page.get_by_role("link", name="lab").click()
        page.get_by_label("Change the default model").select_option("other")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#default")).to_have_text("other")
        expect(page.locator("#model")).to_have_value("other")
        assert json.loads((machine.home / ".soba/config.json").read_text())["defaultModels"] == {
            "lab": "other"
        }
        look(page, "runtime")

        page.goto(hub.url)
        machine.server.play(
            Turn(MARKUP, [bash("touch allowed")]), bash("touch unanswered"), "All done."
        )
        run = app.start("Tidy up the reports").json()["id"]
        expect(page.get_by_text("touch allowed")).to_be_visible()
        look(page, "owner")
        forged = page.request.post(
            f"{hub.url}/runs/{run}/answer", form={"seq": 1, "answer": "allow"}
        )
        assert forged.status == 403
        page.get_by_role("button", name="Allow once").click()
        expect(page.get_by_text("touch unanswered").last).to_be_visible()
        expect(page.get_by_text("All done.")).to_be_visible()
        expect(page.get_by_text(MARKUP)).to_be_visible()
        expect(page.get_by_text("No check ran after the last change")).to_be_visible()
        look(page, "run")
        assert os.listdir(machine.folder) == ["allowed"] and machine.server.last["model"] == "other"
        assert "did not answer in time" in machine.server.tool_results()[1]

        page.goto(app.link("bob")["url"])
        for path in (f"runs/{run}", f"machines/{machine.id}/runtimes/lab", "sign-out", "nope"):
            assert page.goto(f"{hub.url}/{path}").status == 404
            expect(page.locator("main")).to_contain_text("There is no such")
        assert app.http.get("/nope").json()["error"]["code"] == "not_found"

        page.goto(re.search(r"http\S+/sign-in/\S+", hub.said)[0])
        expect(page.get_by_text("3 requests")).to_be_visible()
        look(page, "operator")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Revoke").first.click()
        expect(page.get_by_text("revoked")).to_be_visible()
        assert app.start().status_code == 401
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_text("not signed in")).to_be_visible()


@pytest.mark.slow
def test_an_owners_reason_for_denying_is_kept_as_their_own_words(page, hub, tmp_path):
    app = hub.app()
    with Machine(tmp_path / "machine", permissions="ask") as machine:
        machine.pair(app).server.play(bash("touch x"), "Left alone.")
        page.goto(app.link()["url"])
        app.start("Tidy up")
        page.get_by_label("If not, why").fill("not that file")
        page.get_by_role("button", name="Deny").click()
        expect(page.get_by_text("Left alone.")).to_be_visible()
        assert "The user said: not that file" in machine.server.tool_results()[0]
        assert os.listdir(machine.folder) == []


@pytest.mark.slow
def test_nothing_on_the_pages_does_more_than_it_shows(page, hub, tmp_path):
    app = hub.app()
    with Machine(tmp_path / "machine", permissions="ask") as machine:
        model = machine.pair(app, "--name", "Ann's laptop").server
        page.goto(app.link()["url"])
        model.play(bash("touch meant"), bash("touch other"))
        first = app.start("First task").json()["id"]
        cards = page.locator(".question")
        expect(cards).to_contain_text(["On Ann's laptop, for First task"])
        cards.get_by_label("If not, why").fill("half a reason")
        second = app.start("Second task").json()["id"]
        expect(cards).to_have_count(2)
        expect(cards.first.get_by_label("If not, why")).to_have_value("half a reason")

        allow = cards.first.get_by_role("button", name="Allow once")
        expect(allow).to_be_enabled()
        allow.hover()
        app.http.post(f"/v1/runs/{first}/cancel")
        expect(cards.first).to_have_attribute("inert", "")
        page.mouse.down()
        page.mouse.up()
        look(page, "questions")
        page.mouse.move(0, 0)
        expect(cards).to_have_count(1)
        assert os.listdir(machine.folder) == []

        model.play(Turn("The start.", [bash("exit 1")]), "All tests pass.")
        for subject in ("touch other", "exit 1"):
            cards.filter(has_text=subject).get_by_role("button", name="Allow once").click()
        expect(page.locator("dl")).to_contain_text("Checkedexit 1 exit 1")
        look(page, "receipt")
        lengthen(app, second, "text_delta")
        expect(page.get_by_text("filler")).to_be_visible()
        expect(page.get_by_text("The start.")).to_be_visible()
        lengthen(app, second, "message")
        expect(page.get_by_text("its first steps are left out")).to_be_visible()

        machine.command("soba-worker", "pair", hub.url, app.link()["code"], "--access", "read")
        machine.pair(app, "--name", "Ann's laptop")
        page.goto(hub.url)
        fix = shlex.split(page.locator("code", has_text="--runtime paid").text_content())
        machine.pair(app, *(word.replace("USD", "5") for word in fix[4:]))
        (now,) = app.machines()
        assert (now["name"], now["grant"]["access"]) == ("Ann's laptop", "read")
        assert {offer["id"] for offer in now["offers"]} == {"lab", "paid"}

        hub.kill()
        expect(page.get_by_role("alert")).to_contain_text("The hub does not answer")
        look(page, "stale")


@pytest.mark.slow
def test_the_examples(page, hub, tmp_path, monkeypatch):
    app = hub.app()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, value in {
        "SOBA_HUB_URL": hub.url,
        "SOBA_HUB_KEY": app.key,
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    with Party(tmp_path / "shop") as shop, Machine(tmp_path / "machine") as machine:
        shop.launch(sys.executable, EXAMPLES / "web_app.py", str(port))
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_role("button", name="Connect my machine").click()
        expect(page.locator("#command")).to_contain_text("soba-worker")
        machine.command(*page.locator("#command").inner_text().splitlines()[0].split())
        machine.start()
        until(lambda: app.machines("demo")[0]["online"])
        machine.server.play(call("lookup_order", number=7), "It is in Oslo.", "Hello there.")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#answer")).to_have_text("It is in Oslo.")
        assert (
            machine.server.tool_names() == ["lookup_order"]
            and "shipped" in machine.server.tool_results()[0]
        )
        command = [sys.executable, EXAMPLES / "openai_client.py", "demo", "Hello"]
        assert subprocess.check_output(command, text=True) == "Hello there.\n"
