"""The operator's pages, in Chromium."""

import json
import time

import pytest
from playwright.sync_api import expect

from soba.hub import billing, tables
from support.browser import MARKUP, check_page
from support.hub import App
from support.hub_health import database_of
from support.pages import await_updates, open_as_operator, run_to_end
from support.script import Fail, Turn
from support.stand_in_worker import StandInWorker

pytestmark = pytest.mark.slow


def ask(app, accept="hosted"):
    body = {"user": "ann", "messages": [{"role": "user", "content": "A secret prompt"}]}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": accept})


@pytest.mark.parametrize("storage", ["sqlite", "postgresql"], indirect=True)
def test_an_apps_health_shows_each_cause_with_its_fix(page, hub, server, machine):
    app = hub.app("Shop", "--monthly-budget", 1)
    open_as_operator(page, hub)
    expect(page.locator("#apps .badge")).to_have_text("idle")
    page.get_by_role("link", name="Shop").click()
    endings, provider = page.locator("#endings"), page.locator("#providers")
    expect(provider.locator(".badge")).to_have_text("working")

    server.play(Fail(401, {"error": {"message": "A secret reply"}}))
    assert not ask(app).is_success
    expect(provider.locator(".badge")).to_have_text("failing")
    expect(endings.locator("code")).to_have_text("soba login house")
    check_page(page, "app-failing")
    server.play(Turn("A secret answer", input_tokens=1_000_000))
    assert ask(app).is_success
    expect(provider.locator(".badge")).to_have_text("working")

    assert ask(app).status_code == 409
    expect(endings.locator("li").first).to_contain_text("--monthly-budget")
    machine.pair(app).server.play("A secret answer")
    run_to_end(app, "A secret task")
    expect(page.locator("#machine-health")).to_contain_text("1 of 1 online")
    expect(page.locator("#machine-health")).to_contain_text("paid is withheld: It is not granted")
    expect(page.locator("#this-month")).to_contain_text("1 hosted request, 1 local request.")
    hub.manage("app", "set", app.id, "--rate-limit", 1)
    assert 429 in [ask(app).status_code for _ in range(3)]
    expect(endings.locator("li").first).to_contain_text("--rate-limit")

    with database_of(hub) as db:
        rows = db.execute(tables.daily_usage.select()).mappings().all()
        day = billing.day_of(time.time() - 3 * 86_400)
        db.execute(tables.daily_usage.insert(), [{**row, "day": day} for row in rows])
    expect(page.locator("figcaption strong")).to_have_text(["Model requests: 4", "Spending: $2.00"])
    expect(page.locator("svg g")).to_have_count(4)
    with database_of(hub) as db:
        db.execute(tables.daily_usage.update().values(without_cost=1))
    expect(page.locator("#usage-table tr").last.locator("td")).to_have_text(
        [day, "1 for at least $1.00", "1 for an unknown cost"]
    )
    check_page(page, "app")
    assert "secret" not in page.content()

    page.get_by_role("link", name="Apps").click()
    expect(page.locator("#apps .badge")).to_have_text("3 problems")
    check_page(page, "apps")
    assert page.goto(f"{page.url}runs").status == 404


def test_a_provider_that_is_down_is_shown_with_its_fix(page, hub, server):
    app = hub.app("Shop", "--monthly-budget", 1)
    open_as_operator(page, hub)
    server.otherwise = Fail(503, "down", {"Retry-After": "0"})
    assert "No machine is paired" not in ask(app).text
    expect(page.locator("#providers .badge")).to_have_text("failing")
    expect(page.locator("#apps")).to_contain_text("house")


def test_the_operator_creates_apps_and_keys_and_sets_budgets(page, hub):
    hub.app(MARKUP)
    open_as_operator(page, hub)
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_label("Monthly budget").fill("2.5")
    await_updates(page)
    page.get_by_role("button", name="Create app").dblclick()
    expect(page.get_by_text("Another app already has this name")).to_be_visible()
    key = page.locator(".copyable code").inner_text()
    check_page(page, "new-key")
    page.reload()
    assert key not in page.content()
    _, created = hub.manage("app", "list")
    assert created["monthly_budget"] == 2.5 and page.url.endswith(created["id"])
    app, keys = App(hub, created["id"], key), page.locator("#keys li")
    expect(keys).to_contain_text([key[:9]])
    expect(keys).to_contain_text(["no use recorded"])
    assert app.machines() == []
    expect(keys).to_contain_text(["last used just now"])

    page.get_by_label("one user").fill("0.25")
    page.get_by_label("Requests a minute").fill("60")
    await_updates(page)
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_have_text(f"Saved the limits of {MARKUP}.")
    limits = [hub.manage("app", "list")[1][name] for name in ("user_budget", "rate_limit")]
    assert limits == [0.25, 60]
    hub.manage("app", "set", app.id, "--user-budget", "none")
    expect(page.get_by_label("one user")).to_have_value("")
    form = {"token": page.locator("#limits [name=token]").input_value()}
    for bad in ("nan", "-1", "five", "1e99"):
        refused = page.request.post(f"{page.url}/limits", form=form | {"monthly_budget": bad})
        assert refused.status == 400 and "The monthly budget must be" in refused.text()

    page.get_by_role("button", name="Create key").click()
    second = App(hub, app.id, page.locator(".copyable code").inner_text())
    page.get_by_role("link", name="Go to the app").click()
    page.get_by_role("link", name=f"Revoke {key[:9]}").click()
    expect(page.locator("dl")).to_contain_text(key[:9])
    expect(page.locator("dl")).to_contain_text(app.id)
    check_page(page, "revoke-key")
    page.get_by_role("button", name="Revoke this key").click()
    expect(keys.last).to_contain_text("revoked")
    assert (app.start().status_code, second.machines()) == (401, [])


def test_a_machines_reasons_are_quoted_counted_once_and_bounded(page, hub, app):
    withheld = [{"id": "lab", "reason": f"Run `this` {MARKUP}", "fix": "soba that"}] * 10_000
    with StandInWorker(app, "ann") as worker:
        worker.connect(hub)
        status = {"type": "status", "version": 1, "report": {"withheld": withheld}}
        worker.socket.send(json.dumps(status))
        open_as_operator(page, hub)
        page.get_by_role("link", name="Shop").click()
        expect(page.locator("#machine-health q")).to_have_text(f"Run this {MARKUP}")
        expect(page.locator("#machine-health li")).to_contain_text("on 1 of 1")
        page.get_by_role("link", name="All machines").click()
        expect(page.locator(".machine details li")).to_have_count(101)
        expect(page.locator(".machine .cut")).to_have_text("And 9,900 more.")
        assert "soba that" not in page.content()
