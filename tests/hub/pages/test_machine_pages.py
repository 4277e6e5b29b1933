"""Connecting a machine, the advice on it, and its default model, in Chromium."""

import json
import shlex
import time

import pytest
from playwright.sync_api import expect

from soba.hub import tables
from support import ollama_chat
from support.browser import MARKUP, check_page
from support.hub import until
from support.hub_health import database_of
from support.pages import await_updates, open_as_operator, run_to_end
from support.server import ModelServer

pytestmark = pytest.mark.slow


def connect_command(page):
    return page.locator("#connect-command .copyable code")


def advice_for(page, runtime):
    page.get_by_text("withheld").click()
    item = page.locator("details li", has=page.get_by_text(runtime, exact=True))
    return shlex.split(item.locator(".copyable code").inner_text())


def test_a_newcomer_connects_with_what_the_empty_page_says(new_page, hub, app, machine):
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto(app.link()["url"])
    expect(page.locator("#connect > li").first).to_contain_text("pipx install")
    first = connect_command(page).inner_text()
    await_updates(page, 3)
    expect(connect_command(page)).to_have_text(first)
    check_page(page, "connect")
    with database_of(hub) as db:
        codes = tables.tickets.update().filter_by(kind="pairing")
        assert db.execute(codes.values(expires=time.time() + 60)).rowcount == 2  # with the link's
    expect(connect_command(page)).not_to_have_text(first)

    page.get_by_role("button", name="Copy the connect command").click()
    expect(page.locator("#notice")).to_have_text("Copied.")
    words = page.evaluate("navigator.clipboard.readText()").split()
    assert words[:3] == ["soba-worker", "connect", hub.url]
    try:
        machine.command(*words)
        expect(page.locator(".machine .badge").first).to_have_text("online")
        expect(page.locator("#connect")).to_have_count(0)
        machine.server.play("Hello.")
        assert run_to_end(app)["result"]["text"] == "Hello."
    finally:
        machine.command("soba-worker", "stop")
    expect(page.locator(".machine")).to_contain_text("last seen just now")
    expect(page.locator(".machine")).to_contain_text(app.machines()[0]["id"])


def test_the_advice_for_a_withheld_runtime_works_as_it_is(page, app, machine):
    machine.pair(app, "--access", "none").server.play("One.", "Two.")
    session = run_to_end(app)["session_id"]
    page.goto(app.link()["url"])
    words = advice_for(page, "paid")
    assert words[:4] == ["soba-worker", "grants", "set", machine.id]
    check_page(page, "advice")
    machine.command(*words)
    expect(page.locator(".machine > ul a")).to_have_text(["lab", "paid"])
    expect(page.locator(".machine")).to_contain_text("no files and no shell")
    assert run_to_end(app, session=session)["result"]["text"] == "Two."


def test_an_older_workers_advice_has_a_code_and_says_so(page, app, machine, old_release):
    machine.variables = old_release
    machine.pair(app, "--access", "read", "--name", "Ann's laptop")
    page.goto(app.link()["url"])
    words = advice_for(page, "paid")
    expect(page.locator("details")).to_contain_text("pairs again with a new code")
    page.mouse.move(0, 0)
    machine.command(*(word.replace("USD", "5") for word in words))
    expect(page.locator(".machine > ul a")).to_have_text(["lab", "paid"])
    (now,) = app.machines()
    assert (now["name"], now["grant"]["access"]) == ("Ann's laptop", "read")

    page.get_by_role("link", name="lab").click()
    page.get_by_label("Change the default model").select_option("other")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#notice")).to_have_text("Saved. The default model is other.")


def test_only_the_operator_gets_advice_for_a_shared_machine(new_page, hub, app, machine):
    open_as_operator(operator := new_page(), hub)
    operator.get_by_role("link", name="Shop").click()
    operator.get_by_role("link", name="connect a shared machine").click()
    machine.command("soba-worker", "pair", *connect_command(operator).inner_text().split()[2:])
    machine.start()
    assert advice_for(operator, "paid")[:3] == ["soba-worker", "grants", "set"]

    (page := new_page()).goto(app.link()["url"])
    page.get_by_text("withheld").click()
    card = page.locator(".machine")
    expect(card).to_contain_text("Only whoever runs this shared machine can change that.")
    assert "soba-worker" not in card.inner_text() and card.get_by_role("link").count() == 0
    assert page.goto(f"{page.url}machines/{app.machines()[0]['id']}/revoke").status == 404

    machine.pair(app, user="bob")  # what a user's machine says is no command for the operator
    theirs = operator.locator(f"#{machine.id}")
    expect(theirs).to_contain_text("Only its owner can change that.")
    assert "soba-worker" not in theirs.text_content()


def test_the_default_model_is_confirmed_and_true(page, app, machine):
    with ModelServer(ollama_chat) as ollama:
        ollama.routes = ollama_chat.routes(
            small=["completion", "tools"], big=["completion", "tools"]
        )
        machine.variables["OLLAMA_HOST"] = ollama.origin
        machine.pair(app, "--runtime", "ollama")
        page.goto(app.link()["url"])
        page.get_by_role("link", name="Ollama").click()
        shown, choice = page.locator("#default"), page.get_by_label("Change the default model")
        expect(shown).to_contain_text("Auto (")
        choice.select_option("big:latest")
        await_updates(page)
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#notice")).to_have_text("Saved. The default model is big:latest.")
        saved = json.loads((machine.home / ".soba/config.json").read_text())["defaultModels"]
        assert saved == {"ollama": "big:latest"}
        expect(shown).to_have_text("big:latest")
        expect(choice).to_have_value("big:latest")

        ollama.routes = ollama_chat.routes(small=["completion", "tools"])
        until(
            lambda: app.start(model="absent") and len(app.machines()[0]["offers"][0]["models"]) < 2
        )
        assert app.start().status_code == 409
        expect(shown).to_have_text("big:latest is gone, so runs that name no model are refused")
        check_page(page, "runtime")
        choice.select_option(label="Auto")
        page.get_by_role("button", name="Save").click()
        expect(shown).to_have_text("Auto (small:latest)")

    token = page.locator("#choice [name=token]").input_value()
    machine.process.terminate()
    expect(page.get_by_text("only while the machine is online")).to_be_visible()
    expect(choice).to_have_count(0)
    late = page.request.post(page.url, form={"token": token, "model": "small:latest"})
    assert late.status == 409 and "offline, so nothing was saved" in late.text()


def test_a_name_cannot_reorder_its_row(page, app, machine):
    machine.pair(app, "--name", f"evil\u202eexe.txt {MARKUP}", user="שלום\u202e")
    page.goto(app.link("שלום\u202e")["url"])
    expect(page.locator(".machine h3 bdi")).to_have_text(f"evil\\u202eexe.txt {MARKUP}")
    name, badge = (page.locator(f".machine h3 {one}").bounding_box() for one in ("bdi", ".badge"))
    assert name["x"] < badge["x"]
    for link in (None, "lab", None):
        assert "\u202e" not in page.content()
        check_page(page, "names")
        page.get_by_role("link", name=link or "Overview", exact=True).click()
