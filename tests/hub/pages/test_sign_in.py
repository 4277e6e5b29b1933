"""Signing in to the pages, and what each viewer may reach."""

import hashlib
import re

import httpx2
import pytest
from playwright.sync_api import expect

from soba.hub import tickets
from support.browser import check_page
from support.hub_health import database_of
from support.pages import add_machines, await_updates, open_as_operator, run_to_end

OPERATORS_STEP, OWNERS_STEP = "soba hub link", "Go back to the app"


def signed_in(hub, link):
    client = httpx2.Client(base_url=hub.url, trust_env=False, follow_redirects=True)
    home = client.get(link)
    client.form = {"token": re.search(r'name="token" value="(\w+)"', home.text)[1], "seq": 1}
    client.base = home.url.path.rstrip("/")
    return client


@pytest.mark.slow
def test_sign_ins_in_one_browser_are_kept_apart(page, hub, app):
    other = hub.app("Clinic")
    add_machines(app, 1, "ann", "For the shop")
    add_machines(other, 1, "ann", "For the clinic", online=True)
    second, third = page.context.new_page(), page.context.new_page()
    response = page.goto(app.link()["url"])
    assert "default-src 'none'" in response.headers["content-security-policy"]
    second.goto(other.link()["url"])
    open_as_operator(third, hub)
    assert {(one["httpOnly"], one["sameSite"]) for one in page.context.cookies()} == {(True, "Lax")}
    for tab, name in ((page, "Shop"), (second, "Clinic")):
        await_updates(tab)
        tab.get_by_role("link", name="Machines", exact=True).click()
        expect(tab.locator("h1")).to_have_text(f"Machines in {name}")
        expect(tab.locator(".machine h3 bdi")).to_have_text([f"For the {name.lower()}"])

    for tab, step, wrong in (
        (second, OWNERS_STEP, OPERATORS_STEP),
        (third, OPERATORS_STEP, OWNERS_STEP),
    ):
        tab.get_by_role("button", name="Sign out").click()
        expect(tab.locator("main")).to_contain_text(step)
        expect(tab.locator("main")).not_to_contain_text(wrong)
    page.reload()
    expect(page.locator(".machine")).to_be_visible()
    hub.manage("key", "revoke", hub.manage("key", "list", app.id)[0]["id"])
    expect(page.locator("h1")).to_have_text("You are not signed in")


@pytest.mark.slow
def test_a_used_link_gives_everyone_their_next_step(new_page, hub, app):
    (page := new_page()).goto(link := app.link()["url"])
    stranger = new_page()
    assert stranger.goto(link).status == 403
    for step in (OWNERS_STEP, OPERATORS_STEP):
        expect(stranger.locator("main")).to_contain_text(step)
    check_page(stranger, "used-link")
    page.goto(link)
    page.get_by_role("link", name="Continue as ann in Shop").click()
    expect(page.locator("h1")).to_have_text("Your machines and runs in Shop")

    for path in ("runs/run_1", "nope"):
        assert page.goto(f"{hub.url}/{path}").status == 404
        expect(page.locator("h1")).to_contain_text("There is no such")
        check_page(page, "not-found")
    assert app.http.get("/nope").json()["error"]["code"] == "not_found"


def test_nobody_reaches_what_is_not_theirs(hub, app, machine):
    machine.pair(app).server.play("A secret answer")
    run, key = run_to_end(app, "A secret task")["id"], hub.manage("key", "list", app.id)[0]["id"]
    ann, bob = (signed_in(hub, app.link(user)["url"]) for user in ("ann", "bob"))
    namesake = signed_in(hub, hub.app("Other").link("ann")["url"])
    operator = signed_in(hub, re.search(r"http\S+/sign-in/\S+", hub.said)[0])
    content = [f"/runs/{run}{rest}" for rest in ("", "/prompt", "/steps/4", "/cancel", "/answer")]
    machines = [f"/machines/{machine.id}/{rest}" for rest in ("runtimes/lab", "revoke")]
    apps = [f"/apps/{app.id}{rest}" for rest in ("", "/limits", "/keys", "/connect", "/machines")]
    apps += ["/apps", f"/keys/{key}/revoke"]

    assert "A secret answer" in ann.get(f"/runs/{run}").text
    assert ann.get(f"/runs/{run}/prompt").text == "A secret task"
    barred = {ann: apps, operator: content} | dict.fromkeys((bob, namesake), content + machines)
    for client, paths in barred.items():
        for path in paths:
            answers = client.get(path), client.post(path, data=client.form)
            assert {one.status_code for one in answers} - {405} == {404}, path
    for client in (bob, namesake, operator):
        assert client.get(f"{ann.base}/runs/{run}").status_code == 401
    assert ann.post(machines[1], data=bob.form).status_code == 403
    assert operator.post(machines[0], data=operator.form).status_code == 409
    assert len(app.machines()) == 1


@pytest.mark.slow
def test_the_first_releases_cookie_and_addresses_still_work(hub, app):
    add_machines(app, 1, "ann", "Hers")
    with database_of(hub) as db:
        cookie = tickets.issue(db, "cookie", tickets.TicketOwner(app.id, "ann"))
    client = httpx2.Client(
        base_url=hub.url, trust_env=False, follow_redirects=True, cookies={"soba_session": cookie}
    )
    assert "Hers" in client.get("/").text
    form = {"token": hashlib.sha256(f"form {cookie}".encode()).hexdigest()}
    assert client.post("/machines/mac_ann_0_False/revoke", data=form).is_success
    assert app.machines() == []
    assert client.post("/sign-out", data=form).status_code == client.get("/").status_code == 401
