"""A grant's budget holds across parallel work and a killed worker, and held money is not spent."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from soba.core.budget import BudgetSpent, RequestSize
from soba.core.errors import StorageError
from soba.core.models import Pricing
from soba.worker import grant_budget
from support import chat
from support.budget import Allowance
from support.hub import until
from support.script import Raw, Turn

HALF_A_DOLLAR = RequestSize(Pricing(0, 100), 0, 5000)


def spent(machine):
    return json.loads(machine.command("soba-worker", "grants", "--json").stdout)[0]["spent"]


def paired(hub, machine, dollars):
    """An app whose requests on the machine cost up to $0.50 each."""
    model = machine.server.provider("paid", pricing={"input": 0, "output": 100}, maxOutput=5000)
    machine.configure(registry={"customProviders": [model | {"costClass": "own-key"}]})
    app = hub.app()
    machine.pair(app, "--runtime", "paid", "--monthly-budget", dollars)
    return app


def ask(app):
    body = {"model": "paid", "user": "ann", "messages": [{"role": "user", "content": "Hi"}]}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": "own-key"})


def is_offered(app):
    route = app.http.post("/v1/route", json={"user": "ann", "accept": ["own-key"]})
    return bool(route.json()["choices"])


def test_requests_wait_in_order_for_money_that_is_only_held():
    async def scenario():
        allowance = Allowance(0.6)
        first = await allowance.budget.reserve(HALF_A_DOLLAR)
        second, third = (
            asyncio.create_task(allowance.budget.reserve(HALF_A_DOLLAR)) for _ in range(2)
        )
        await asyncio.sleep(0)
        assert (allowance.ledger.remaining, allowance.on_disk) == (0.6, 0.5)
        first.settle(0.05)
        assert (await second).max_output == 5000 and not third.done()
        second.result().settle(0.29995)
        assert (await third).max_output == 2500
        third.result().settle(0)
        assert allowance.on_disk == pytest.approx(0.34995)

    asyncio.run(scenario())


@pytest.mark.parametrize(("dollars", "limit"), [(0.55, None), (0.80005, 3000)])
def test_after_the_wait_a_request_gets_a_useful_limit_or_none(monkeypatch, dollars, limit):
    async def second():
        await allowance.budget.reserve(HALF_A_DOLLAR)
        try:
            return (await allowance.budget.reserve(HALF_A_DOLLAR)).max_output
        except BudgetSpent as error:
            assert "held by other requests" in str(error)

    monkeypatch.setattr(grant_budget, "SETTLEMENT_WAIT_SECONDS", 0)
    allowance = Allowance(dollars)
    assert asyncio.run(second()) == limit
    assert allowance.ledger.remaining == dollars


def test_a_reservation_that_cannot_be_saved_is_refused():
    allowance = Allowance(1)
    allowance.path.parent.parent.mkdir(parents=True)
    allowance.path.parent.write_text("")
    with pytest.raises(StorageError):
        asyncio.run(allowance.budget.reserve(HALF_A_DOLLAR))
    assert not allowance.ledger.held


@pytest.mark.slow
def test_parallel_runs_and_completions_spend_no_more_than_the_budget(hub, machine):
    app = paired(hub, machine, 1.2005)
    machine.server.otherwise = lambda body: Turn("Hi.", output_tokens=body["max_tokens"])
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(ask, app) for _ in range(6)]
        runs = [pool.submit(app.start, accept=["own-key"]) for _ in range(6)]
    for started in (one.result() for one in runs):
        if started.is_success:
            app.events(started.json()["id"])
    assert all(answer.result().status_code != 500 for answer in answers)
    assert sorted(body["max_tokens"] for body in machine.server.requests)[1:] == [5000, 5000]
    assert 1.2 <= spent(machine) <= 1.2005 + 1e-9
    until(lambda: ask(app) and not is_offered(app))


@pytest.mark.slow
def test_held_money_withholds_nothing_and_ends_no_run(hub, machine):
    app, release = paired(hub, machine, 0.5), threading.Event()
    machine.server.play(lambda body: release.wait(30) and "First.", "Second.")
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(app.run, accept=["own-key"])
        until(lambda: machine.server.requests)
        assert spent(machine) == 0.5 and is_offered(app)
        seen = []
        second = pool.submit(app.run, accept=["own-key"], on_event=seen.append)
        until(lambda: any(event.type == "run_started" for event in seen))
        release.set()
    assert (first.result().text, second.result().text) == ("First.", "Second.")
    assert spent(machine) == pytest.approx(0.002)


@pytest.mark.slow
def test_a_killed_workers_reservation_stays_spent(hub, machine):
    app = paired(hub, machine, 0.70005)
    machine.server.play(Turn("Partly", ending="hang"), "Done.")
    run = app.start(accept=["own-key"]).json()["id"]
    until(lambda: machine.server.requests)
    machine.kill()
    (path,) = machine.home.glob(".soba/worker/*/spending.json")
    saved = json.loads(path.read_text())
    assert (saved["version"], list(saved["months"].values())) == (1, [0.5])
    machine.start()
    app.events(run)
    until(lambda: is_offered(app))
    assert app.run(accept=["own-key"]).text == "Done."
    assert machine.server.last["max_tokens"] == 2000


@pytest.mark.slow
def test_a_run_that_is_cancelled_in_mid_reply_shows_what_the_grant_was_charged(hub, machine):
    app = hub.app()
    machine.pair(app, "--runtime", "paid", "--monthly-budget", 5)
    machine.server.play(Turn("Partly", ending="hang"))
    run = app.start("word " * 6000, accept=["own-key"]).json()["id"]
    until(lambda: machine.server.requests)
    app.http.post(f"/v1/runs/{run}/cancel")
    app.events(run)
    result = app.state(run)["result"]
    assert (result["status"], result["cost_estimated"]) == ("cancelled", True)
    assert 0.01 < result["cost"] == pytest.approx(spent(machine))


@pytest.mark.slow
def test_a_local_model_with_prices_is_not_charged_to_the_grant(hub, machine):
    model = machine.server.provider(pricing={"input": 1, "output": 1})
    machine.configure(registry={"customProviders": [model]})
    machine.pair(app := hub.app())
    machine.server.play("Done.")
    assert app.run().text == "Done." and spent(machine) == 0


@pytest.mark.slow
def test_a_run_that_the_grant_cannot_pay_for_moves_on_and_leaves_it_usable(hub, machine, server):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app, "--runtime", "paid", "--monthly-budget", 0.005).server.play("On the key.")
    server.play("On the hub.")
    accept = ["own-key", "hosted"]
    assert app.run("word " * 4000, accept=accept).text == "On the hub."
    assert app.run(accept=accept).text == "On the key."


@pytest.mark.slow
def test_a_completion_that_the_grant_cannot_pay_for_moves_on_or_is_refused_as_a_quota(hub, machine):
    app = hub.app()
    machine.pair(app, "--runtime", "paid", "--runtime", "lab", "--monthly-budget", 0.005)
    machine.server.play("For free.")

    def ask_accepting(classes):
        body = {"user": "ann", "messages": [{"role": "user", "content": "word " * 4000}]}
        return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": classes})

    refused = ask_accepting("own-key")
    assert (refused.status_code, refused.headers["X-Should-Retry"]) == (429, "false")
    assert refused.json()["error"]["code"] == "insufficient_quota"
    assert "this machine's owner" in refused.text
    assert "For free." in ask_accepting("own-key, local").text


@pytest.mark.slow
def test_the_released_worker_reads_what_this_one_has_spent_and_reserved(hub, machine, old_release):
    app = paired(hub, machine, 2)
    machine.server.play(Turn("Partly", ending="hang"))
    machine.server.otherwise = Turn("Done.", output_tokens=1000)
    run = app.start(accept=["own-key"]).json()["id"]
    until(lambda: machine.server.requests)
    machine.kill()
    machine.variables = old_release
    assert spent(machine) == 0.5
    machine.start()
    app.events(run)
    until(lambda: is_offered(app))
    assert app.run(accept=["own-key"]).text == "Done."
    machine.variables = {}
    assert spent(machine) == pytest.approx(0.6)


def test_a_request_does_not_wait_for_held_money_if_it_can_have_half_of_its_limit():
    async def limits():
        budget, size = Allowance(1.60005).budget, RequestSize(Pricing(0, 100), 0, 10_000)
        return [(await budget.reserve(size)).max_output for _ in range(2)]

    assert asyncio.run(limits()) == [10_000, 6000]


@pytest.mark.slow
def test_a_run_that_moves_on_reports_what_both_budgets_were_charged(hub, machine, server):
    app = paired(hub, machine, 0.10005)
    hub.manage("app", "set", app.id, "--monthly-budget", 5)
    # All of the lowered limit goes on reasoning that the provider hides.
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1000}}
    machine.server.play(Raw([chat.delta("length"), usage, "data: [DONE]\n\n"]))
    server.play("On the hub.")
    result = app.run(accept=["own-key", "hosted"])
    assert (result.status, result.text) == ("completed", "On the hub.")
    assert spent(machine) == pytest.approx(0.1)
    assert result.cost == pytest.approx(0.1 + hub.manage("app", "list")[0]["spent"])
