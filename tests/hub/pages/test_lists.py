"""The lists of runs and machines, in Chromium, and what they cost."""

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from soba.hub import tables
from soba.hub.pages import questions, run_list
from soba.hub.tickets import TicketOwner
from support.browser import MARKUP, check_page
from support.hub_health import database_of
from support.pages import (
    add_machines,
    await_updates,
    copy_run,
    open_as_operator,
    run_to_end,
)
from support.script import Turn

pytestmark = pytest.mark.slow
on_each_database = pytest.mark.parametrize("storage", ["sqlite", "postgresql"], indirect=True)


def search(page, text):
    with page.expect_navigation():
        page.get_by_role("searchbox").fill(text)
        page.keyboard.press("Enter")


@on_each_database
def test_runs_are_paged_searched_and_counted_with_the_active_on_top(page, hub, app, machine):
    machine.pair(app).server.play(Turn("Going", ending="hang"), "Done.")
    app.start("Still going")
    page.goto(app.link()["url"])
    expect(page.locator("#active .badge")).to_have_text("running")
    ended = run_to_end(app, f"Ёлка 100% {MARKUP}")["id"]
    copy_run(hub, ended, 2100, "Newer run {}", shift=0.001)
    expect(page.locator("#ended-runs h2")).to_contain_text("more than 1,000")
    expect(page.locator("#active a")).to_have_text("Still going")

    page.get_by_role("link", name="All runs").click()
    titles = page.locator("#ended a")
    expect(titles).to_have_text([f"Newer run {n}" for n in range(2100, 2080, -1)])
    page.get_by_role("link", name="Older").click()
    expect(titles).to_have_text([f"Newer run {n}" for n in range(2080, 2060, -1)])
    expect(page.locator("#active a")).to_have_text("Still going")
    check_page(page, "runs")

    search(page, "ёЛКА 100%")
    expect(page.get_by_text("None of the latest 2,000 runs matches")).to_be_visible()
    page.get_by_role("link", name="Search older runs").click()
    expect(titles).to_have_text([f"Ёлка 100% {MARKUP}"])
    search(page, "running")
    expect(page.locator("#active-runs h2")).to_have_text("Active 1 found")

    page.goto(app.link("bob")["url"])
    page.goto(f"{hub.url}/runs?before={ended}&search=%00")
    expect(page.get_by_text("None yet.")).to_be_visible()
    assert page.goto(f"{hub.url}/runs?page=0").status == 400


def test_a_run_stored_without_a_title_is_listed_by_its_prompt(page, hub, app, machine):
    machine.pair(app).server.play("Done.")
    run_to_end(app, "From an\nearlier release")
    with database_of(hub) as db:
        db.execute(tables.runs.update().values(title=None))
    page.goto(app.link()["url"])
    expect(page.locator("#ended a")).to_have_text("From an earlier release")


@pytest.mark.parametrize("statistics", ["ANALYZE", "SELECT 1"])
def test_the_cost_of_an_owners_lists_does_not_grow_with_history(hub, app, machine, statistics):
    def steps_of_sqlite():
        steps = []
        with database_of(hub) as db:
            db.execute(sa.text(statistics))
            db.connection.set_progress_handler(lambda: steps.append(1), 100)
            run_list.list_active(db, owner, "", 1)
            questions.load(db, owner, None, "")
            for text in ("", "no such run"):
                older = run_list.list_ended(db, owner, text, None).older
                run_list.list_ended(db, owner, text, older)
        return len(steps)

    machine.pair(app).server.play("Done.")
    run, owner = run_to_end(app)["id"], TicketOwner(app.id, "ann")
    copy_run(hub, run, 5000)
    with_few = steps_of_sqlite()
    copy_run(hub, run, 45_000, shift=-2)
    assert 0 < steps_of_sqlite() < with_few * 1.1


@on_each_database
def test_machines_are_paged_searched_and_counted_with_the_online_on_top(page, hub, app, machine):
    machine.pair(app, "--name", "Ноутбук")
    add_machines(app, 60)
    add_machines(app, 1, "bob", "Bob's")
    names = page.locator(".machine h3 bdi")
    open_as_operator(page, hub)
    page.get_by_role("link", name="Shop").click()
    page.get_by_role("link", name="All machines").click()
    expect(page.locator("#counts")).to_contain_text("1 of 62 online")
    expect(names.first).to_have_text("Ноутбук")
    seen = names.all_inner_texts()
    for first in (21, 41, 61):
        page.get_by_role("link", name="Next").click()
        expect(page.locator("#pager")).to_contain_text(f"{first} to")
        seen += names.all_inner_texts()
    assert len(set(seen)) == 62
    check_page(page, "operator-machines")
    # The tests' PostgreSQL has the C locale, which knows the case of no other script.
    for text, found in (
        ("Ноут" if hub.database else "НОУТ", ["Ноутбук"]),
        ("bob", ["Bob's"]),
        ("%", []),
    ):
        search(page, text)
        expect(names).to_have_text(found)

    page.goto(app.link()["url"])
    add_machines(app, 1, "ann", "Ann's old one")
    expect(names.nth(1)).to_have_text("Ann's old one")
    expect(page.locator("#machine-list h2")).to_contain_text("1 of 62 online")


def test_a_list_holds_still_under_the_pointer_and_revoking_names_its_target(page, hub, app):
    add_machines(app, 1, "ann", "Meant")
    open_as_operator(page, hub)
    page.goto(f"{hub.url}/apps/{app.id}/machines")
    names = page.locator(".machine h3 bdi")
    page.get_by_role("link", name="Revoke Meant").hover()
    add_machines(app, 1, "bob", "Other", online=True)
    expect(names).to_have_text(["Meant", "Other"])
    await_updates(page)
    page.mouse.down()
    page.mouse.up()

    expect(page.get_by_role("heading", level=1)).to_have_text("Revoke Meant?")
    expect(page.locator("dl")).to_contain_text("mac_ann_0_False")
    expect(page.locator("dl")).to_contain_text("ann in Shop")
    check_page(page, "revoke")
    page.get_by_role("button", name="Revoke this machine").dblclick()
    expect(page.locator("#notice")).to_have_text("Revoked Meant (mac_ann_0_False).")
    expect(names).to_have_text(["Other"])


def test_the_last_active_run_stays_under_the_pointer_when_it_ends(page, app, machine):
    machine.pair(app).server.play(Turn("Going", ending="hang"))
    run = app.start("Still going").json()["id"]
    page.goto(app.link()["url"])
    page.get_by_role("link", name="Still going").hover()
    app.http.post(f"/v1/runs/{run}/cancel")
    expect(page.locator("#active li")).to_contain_class("gone")
    page.mouse.move(0, 0)
    expect(page.locator("#active-runs")).to_be_hidden()
