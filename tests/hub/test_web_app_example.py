"""examples/web_app.py in Chromium, and examples/openai_client.py, through a real hub and worker."""

import shlex
import socket
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support import chat
from support.browser import MARKUP, PHONE, check_page
from support.hosts import site
from support.hub import Party, until
from support.script import Fail, Raw, Turn, call
from support.servers import free_port
from support.stand_in_worker import FINISHED, StandInWorker
from support.webhook_receiver import sql

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("storage", ["sqlite"], indirect=True)]


class Shop(Party):
    """The example's process, as an app of `hub`."""

    def __init__(self, home, hub):
        super().__init__(home)
        self.hub, self.app, self.port = hub, hub.app(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.variables = {"SOBA_HUB_URL": hub.url, "SOBA_HUB_KEY": self.app.key}
        self.variables["NO_PROXY"] = "127.0.0.1"

    def start(self):
        self.launch(sys.executable, EXAMPLES / "web_app.py", str(self.port))
        until(self._is_listening)
        return self

    def _is_listening(self):
        assert self.process.poll() is None, (self.home / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def connect(self, page, machine):
        """Open the page, and run the command that it shows. Returns the hub's name for the user."""
        page.goto(self.url)
        page.get_by_role("button", name="Connect my machine").click()
        return self.run_shown_command(page, machine)

    def run_shown_command(self, page, machine):
        expect(page.locator("#command")).to_be_visible()
        program, verb, url, code, *flags = shlex.split(page.locator("#command").inner_text())
        assert [program, verb, url] == ["soba-worker", "connect", self.hub.url]
        assert flags == ["--access", "none"]
        assert "Connected to Shop" in machine.command(program, verb, url, code, *flags).stdout
        ((user,),) = sql(self.hub, "SELECT user_id FROM machines")
        until(lambda: self.app.machines(user)[0]["online"])
        return user

    def runs(self):
        return self.app.http.get("/v1/runs").json()["data"]


@pytest.fixture
def machine(machine):
    """The machine, whose worker `soba-worker connect` leaves in the background."""
    yield machine
    machine.command("soba-worker", "stop")


@pytest.fixture
def shop(hub, tmp_path):
    with Shop(tmp_path / "shop", hub) as party:
        yield party.start()


def ask(page):
    page.get_by_role("button", name="Ask").click()


def expect_answer(page, text):
    """Wait until the page has finished, with this answer and no error."""
    expect(page.locator("#answer")).to_have_text(text)
    expect(page.get_by_role("button", name="Ask")).to_be_enabled()
    expect(page.locator("#answer")).to_have_text(text)
    expect(page.locator("#ask-error")).to_be_empty()


def test_connecting_and_asking_by_keyboard_on_a_phone(new_page, shop, machine):
    page = new_page(viewport=PHONE, is_mobile=True)
    page.goto(shop.url)
    assert page.evaluate("innerWidth") == PHONE["width"]
    check_page(page, "example-empty")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    shop.run_shown_command(page, machine)
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="See my machines")).to_be_focused()

    answer = f"It is in Oslo: 已发货. {MARKUP} {'long' * 40}"
    machine.server.play(Turn("Let me look.", [call("lookup_order", number=7)]), answer)
    page.keyboard.press("Tab")
    page.keyboard.type("Où est ma commande 7 ?")
    page.keyboard.press("Enter")
    expect_answer(page, f"Let me look. {answer}")
    expect(page.get_by_label("Your question")).to_be_focused()
    assert "Où est ma commande 7 ?" in machine.server.last["messages"][1]["content"]
    assert machine.server.tool_names() == ["lookup_order"]
    assert "shipped" in machine.server.tool_results()[0]
    check_page(page, "example-answer")


def test_a_second_visitor_gets_neither_the_first_ones_machine_nor_questions(
    new_page, shop, machine
):
    ann, bob = new_page(), new_page()
    user = shop.connect(ann, machine)
    machine.server.play("For Ann.")
    ann.reload()  # she stays the same user
    ann.get_by_label("Your question").fill("My private question")
    ask(ann)
    expect_answer(ann, "For Ann.")
    (cookie,) = ann.context.cookies()
    assert cookie["httpOnly"] and cookie["value"].encode() not in shop.hub.stored()

    bob.goto(shop.url)
    ask(bob)
    expect(bob.locator("#ask-error")).to_contain_text("No machine of yours")
    check_page(bob, "example-no-machine")
    bob.context.add_cookies([cookie | {"value": user}])  # the hub's name for her is no password
    with bob.expect_response("**/ask"):
        ask(bob)
    expect(bob.locator("#ask-error")).to_contain_text("No machine of yours")
    assert len(machine.server.requests) == 1

    def hub_page(page):
        page.get_by_role("button", name="Connect my machine").click()
        with page.expect_popup() as opened:
            page.get_by_role("link", name="See my machines").click()
        opened.value.wait_for_load_state()
        return opened.value.content()

    assert "My private question" in hub_page(ann)
    assert "My private question" not in hub_page(bob)


def test_another_sites_page_can_neither_ask_nor_connect(page, shop, machine, tmp_path):
    shop.connect(page, machine)
    (tmp_path / "other").mkdir()
    with site(tmp_path / "other") as other:
        # The hub differs only in its port, so the browser sends the cookie from there.
        for origin in (f"http://{other.entry}/", f"{shop.hub.url}/openapi.json"):
            for path in ("/ask", "/connect"):
                page.goto(origin)
                form = f'<form method="post" action="{shop.url}{path}"><button>Go</button></form>'
                page.set_content(form)
                with page.expect_response(f"{shop.url}{path}") as answered:
                    page.get_by_role("button").click()
                assert answered.value.status == 403
                page.wait_for_url(f"{shop.url}{path}")
        page.goto(f"http://{other.entry}/")
        send = """(url) => fetch(url, {
            method: "POST", credentials: "include", headers: {"X-Requested-With": "fetch"},
        }).then(() => "sent", () => "blocked")"""
        assert page.evaluate(send, f"{shop.url}/ask") == "blocked"
    assert shop.runs() == []


def test_a_double_click_or_a_second_enter_asks_once(page, shop, machine):
    shop.connect(page, machine)
    may_answer = threading.Event()
    machine.server.play(lambda _: may_answer.wait() and "One answer.")
    page.get_by_role("button", name="Ask").dblclick()
    page.keyboard.press("Enter")
    page.get_by_label("Your question").press("Enter")
    may_answer.set()
    expect_answer(page, "One answer.")
    assert len(shop.runs()) == 1


def test_a_retry_voids_only_the_unfinished_message(page, shop, machine):
    shop.connect(page, machine)
    machine.server.play(
        Turn("Let me look.", [call("lookup_order", number=7)]),
        Turn("It is lost", ending="error"),
        Turn("It is in Oslo", ending="hang"),  # so no whole message puts it right
    )
    ask(page)
    expect(page.locator("#answer")).to_have_text("Let me look. It is in Oslo")


def test_a_fall_back_voids_the_first_runtimes_text(page, shop, machine):
    providers = [machine.server.provider(name) for name in ("first", "second")]
    machine.configure(registry={"customProviders": providers})
    user = shop.connect(page, machine)
    spent = Raw([chat.delta(content="It is lost"), chat.SPENT.body])
    machine.server.play(spent, Turn("It is in Oslo", ending="hang"))
    ask(page)
    expect(page.locator("#answer")).to_have_text("It is in Oslo")
    page.close()
    ((run,),) = sql(shop.hub, "SELECT id FROM runs")
    assert shop.app.ended(run)["user"] == user
    events = shop.app.events(run)
    assert [one["runtime"] for one in events if one["type"] == "routed"][-1] == "second"
    assert "retry" not in [one.get("code") for one in events]


def test_a_runtime_that_sends_no_deltas(page, shop, machine):
    user = shop.connect(page, machine)
    machine.command("soba-worker", "stop")
    until(lambda: not shop.app.machines(user)[0]["online"])
    with StandInWorker(shop.app, user) as worker:
        worker.connect(shop.hub)
        until(lambda: any(one["online"] for one in shop.app.machines(user)))
        ask(page)
        worker.run = worker.receive("start")["run"]
        started = {"type": "run_started", "session_id": "s", "workspace": ""}
        started |= {"runtime": "lab", "model": "model"}
        worker.send(started, {"type": "message", "text": "All at once.", "final": True}, FINISHED)
        expect_answer(page, "All at once.")


@pytest.mark.parametrize("leave", ["close", "reload"])
def test_leaving_cancels_the_run_even_while_the_model_is_silent(page, shop, machine, leave):
    shop.connect(page, machine)
    machine.server.play(Turn("It is in", ending="hang"))
    ask(page)
    expect(page.locator("#answer")).to_have_text("It is in")
    (run,) = shop.runs()
    getattr(page, leave)()
    assert shop.app.ended(run["id"])["state"] == "cancelled"


def test_a_run_that_fails_or_is_cancelled_says_so(page, shop, machine):
    shop.connect(page, machine)
    machine.server.play(Fail(400, chat.error(f"Broken {MARKUP}")), Turn("It is in", ending="hang"))
    ask(page)
    expect(page.locator("#ask-error")).to_contain_text(f"Broken {MARKUP}")
    check_page(page, "example-failed")
    ask(page)
    expect(page.locator("#answer")).to_have_text("It is in")
    expect(page.locator("#ask-error")).to_be_empty()
    shop.app.http.post(f"/v1/runs/{shop.runs()[0]['id']}/cancel")
    expect(page.locator("#ask-error")).to_contain_text("cancelled")
    expect(page.locator("#answer")).to_have_text("It is in")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong key", "The key is missing, wrong or revoked."),
        ("hub down", "The hub at "),
        ("shop down", "The shop cannot be reached."),
        ("no cookie", "Allow cookies"),
    ],
)
def test_connect_and_ask_show_their_errors(page, shop, fault, message):
    page.goto(shop.url)
    if fault == "wrong key":
        shop.kill()
        shop.variables["SOBA_HUB_KEY"] = "wrong"
        shop.start()
    elif fault == "no cookie":
        page.context.clear_cookies()
    else:
        (shop.hub if fault == "hub down" else shop).kill()
    for name in ("Connect my machine", "Ask"):
        page.get_by_role("button", name=name).click()
    expect(page.get_by_role("alert")).to_contain_text([message, message])
    expect(page.locator("#command")).to_be_hidden()
    expect(page.get_by_role("button", disabled=True)).to_have_count(0)


def test_a_question_that_is_too_long_or_blank_is_refused(page, shop):
    page.goto(shop.url)
    for question, message in (("x" * 16_001, "too long"), (" ", "empty")):
        page.get_by_label("Your question").fill(question)
        ask(page)
        expect(page.locator("#ask-error")).to_contain_text(message)
        expect(page.get_by_label("Your question")).to_have_value(question)


def test_the_openai_client(hub, machine, tmp_path):
    shop = Shop(tmp_path / "shop", hub)
    machine.pair(shop.app, "--access", "none").server.play("Hello there.")
    done = shop.command(sys.executable, EXAMPLES / "openai_client.py", "ann", "Hello")
    assert done.stdout == "Hello there.\n"
