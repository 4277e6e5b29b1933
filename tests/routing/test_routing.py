"""Offers and matching, on model runtimes. The agents' own are in test_runtimes.py."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import soba as api
from soba.core.offers import (
    MachineOffers,
    OfferedModel,
    RuntimeOffer,
    RuntimeRequirements,
    UnavailableRuntime,
)
from soba.routing.match import match
from support import ollama_chat
from support.chat import error
from support.command import cli, configure, of_type
from support.script import Fail, call
from support.server import ModelServer

CLASSES = st.sampled_from(["local", "subscription", "own-key", "hosted"])
RUNTIMES, NAMES = st.sampled_from("abcd"), st.sampled_from("xyz")
NEEDS = st.lists(st.sampled_from(["files", "shell"]), unique=True).map(tuple)
MODELS = st.builds(OfferedModel, id=NAMES, tools=st.booleans(), cost_class=st.none() | CLASSES)
OFFERS = st.builds(
    RuntimeOffer,
    id=RUNTIMES,
    name=st.just(""),
    family=st.sampled_from(["agent", "model"]),
    models=st.lists(MODELS, unique_by=lambda model: model.id).map(tuple),
    default_model=st.none() | NAMES,
    capabilities=NEEDS,
    cost_class=CLASSES,
    app_tools=st.booleans(),
)
MACHINE_OFFERS = st.builds(
    MachineOffers,
    st.lists(OFFERS, unique_by=lambda offer: offer.id).map(tuple),
    st.lists(st.builds(UnavailableRuntime, RUNTIMES, st.just(""), st.just("")), max_size=2).map(
        tuple
    ),
)
REQUIREMENTS = st.builds(
    RuntimeRequirements,
    accept=st.lists(CLASSES).map(tuple),
    runtimes=st.none() | st.lists(RUNTIMES).map(tuple),
    model=st.none() | NAMES,
    needs=NEEDS,
    app_tools=st.booleans(),
)


@given(st.dictionaries(st.sampled_from("12"), MACHINE_OFFERS), REQUIREMENTS)
@pytest.mark.slow
def test_a_match_keeps_to_what_was_asked_and_explains_the_rest(reports, requirements):
    route = match(reports, requirements)
    for choice in route.choices:
        report = reports[choice.machine]
        (offer,) = [offer for offer in report.offers if offer.id == choice.runtime]
        own = [model.cost_class for model in offer.models if model.id == choice.model]
        assert choice.cost_class == ((own and own[0]) or offer.cost_class) in requirements.accept
        assert choice.model == (requirements.model or offer.default_model)
        assert own or not requirements.model
        assert choice.runtime not in [withheld.id for withheld in report.withheld]
        assert requirements.runtimes is None or choice.runtime in requirements.runtimes
        assert (
            set(requirements.needs) <= set(offer.capabilities)
            and offer.app_tools >= requirements.app_tools
        )
    ranks = [requirements.accept.index(choice.cost_class) for choice in route.choices]
    assert ranks == sorted(ranks)
    judged = {(one.machine, one.runtime) for one in (*route.choices, *route.passed_over)}
    assert judged >= {
        (name, offer.id) for name, report in reports.items() for offer in report.offers
    }


def test_a_limit_on_cost_passes_over_an_agent_that_could_not_count_it():
    agents = tuple(
        RuntimeOffer(id=name, name=name, family="agent", cost_class="own-key")
        for name in ("codex", "claude-code")
    )
    route = match({"": MachineOffers(agents)}, RuntimeRequirements(accept=("own-key",), max_cost=1))
    assert [choice.runtime for choice in route.choices] == ["claude-code"]


@pytest.fixture
def ollama(monkeypatch, server):
    """A machine with Ollama, and with `server` as a metered provider."""
    with ModelServer(ollama_chat) as running:
        monkeypatch.setenv("OLLAMA_HOST", running.origin)
        cloud = {"capabilities": ["tools"], "remote_host": "https://ollama.com"}
        running.routes = ollama_chat.routes(chatty=["completion"], coder=["tools"], cloud=cloud)
        paid = {
            **server.provider("paid", pricing={"input": 1, "output": 2}),
            "costClass": "own-key",
        }
        keyless = {**server.provider("locked"), "apiKeyEnv": "LOCKED_KEY"}
        configure(provider="paid", registry={"customProviders": [paid, keyless]})
        yield running


def status(*flags):
    return subprocess.check_output(["soba-worker", "--status", *flags], text=True)


def test_status(ollama, server):
    report = json.loads(status("--json"))
    offers = {offer["id"]: offer for offer in report["offers"]}
    assert offers["ollama"] | {"models": None} == {
        "id": "ollama",
        "name": "Ollama",
        "version": "0.24.0",
        "family": "model",
        "models": None,
        "default_model": "coder:latest",
        "native_tools": [],
        "capabilities": ["files", "shell"],
        "cost_class": "local",
        "pricing": None,
        "app_tools": True,
        "signed_in": True,
        "embedding_models": [],
    }
    assert offers["paid"]["pricing"] == {"input": 1, "output": 2}
    assert {"id": "locked", "reason": "It has no key.", "fix": "soba login locked"} in report[
        "withheld"
    ]
    assert "soba login locked" in status() and not server.requests and not ollama.requests


def test_with_nothing_accepted_by_name_the_configured_model_serves(ollama, server):
    server.play("Paid.")
    assert api.run("task", model="scripted").runtime == "paid"


def test_the_order_of_accept_decides(ollama, server):
    ollama.play("Local.")
    server.play("Paid.")
    events = []
    assert api.run("task", accept=["local", "own-key"], on_event=events.append).text == "Local."
    routed = events[1]
    assert (routed.type, routed.runtime, routed.cost_class, routed.profile) == (
        "routed",
        "ollama",
        "local",
        "machine",
    )
    assert api.run("task", accept=["own-key", "local"], runtimes=["paid", "ollama"]).text == "Paid."


def test_the_owners_default_model(ollama):
    ollama.play("Hi.")
    api.run("task", accept=["local"], overrides={"defaultModels": {"ollama": "chatty"}})
    assert ollama.last["model"] == "chatty"


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"runtimes": ["paid"]}, "paid: Its cost class, own-key, is not accepted"),
        ({"accept": ["local"], "model": "cloud"}, "ollama: Its cost class, own-key, is not"),
        ({"accept": ["local"], "model": "other"}, "ollama: It does not serve `other`"),
        ({"accept": ["local"], "model": "chatty", "needs": ["shell"]}, "cannot call tools"),
        ({"accept": ["own-key"], "model": "cloud", "max_cost": 1}, "price of `cloud` is unknown"),
        ({"runtimes": ["locked"]}, "soba login locked"),
        ({"runtimes": ["nope"]}, "nope: It is not offered"),
        ({"accept": []}, "is not accepted"),
    ],
)
def test_no_match_says_why(ollama, server, keywords, reason):
    with pytest.raises(api.NoRuntime, match=reason) as raised:
        api.run("task", **keywords)
    assert raised.value.passed_over and not server.requests and not ollama.requests


@pytest.mark.parametrize(
    "keywords", [{"accept": ["free"]}, {"accept": "local"}, {"needs": ["gpu"]}]
)
def test_a_bad_request(keywords):
    with pytest.raises(api.ConfigError, match=r"accept|needs"):
        api.run("task", **keywords)


def test_route(ollama):
    done = cli("route", "--accept", "own-key,local", "--json")
    assert [choice["runtime"] for choice in json.loads(done.stdout)["choices"]] == [
        "paid",
        "ollama",
    ]
    done = cli("route", "--runtimes", "paid")
    assert done.returncode == 1 and "own-key, is not accepted" in done.stdout


def test_a_run_that_has_done_nothing_moves_on_but_only_within_what_was_accepted(ollama, server):
    ollama.otherwise = Fail(400, {"error": "broken"})
    server.play("Paid.")
    assert api.run("task", accept=["local"]).status == "failed" and not server.requests
    events = []
    result = api.run("task", accept=["local", "own-key"], on_event=events.append)
    assert (result.text, result.runtime) == ("Paid.", "paid")
    assert [event.runtime for event in of_type(events, "routed")] == ["ollama", "paid"]


@pytest.mark.parametrize("handoff", [False, True])
def test_a_run_that_has_done_something_is_never_started_again(ollama, server, handoff):
    server.play(
        call("write", path="a", content="a"), Fail(429, error("Spent", "insufficient_quota"))
    )
    ollama.play("Finished.")
    result = api.run("task", accept=["own-key", "local"], handoff=handoff)
    assert (result.status, result.changed) == ("completed" if handoff else "failed", ("a",))
    assert [ollama.wire.tool_results(body) for body in ollama.requests] == [
        ["Created a (1 bytes)."]
    ] * handoff


def test_a_session_stays_on_its_runtime(ollama, server):
    server.play("One.", "Two.")
    session = api.run("task", accept=["own-key"]).session_id
    assert api.run("more", accept=["local", "own-key"], session=session).text == "Two."
    with pytest.raises(api.NoRuntime, match="stays there"):
        api.run("more", accept=["local"], session=session)


def test_a_local_session_continues_with_a_metered_provider_only_if_that_is_named(ollama, server):
    ollama.play("One.", "Two.")
    session = api.run("task", accept=["local"]).session_id
    assert api.run("more", session=session).runtime == "ollama" and not server.requests
    server.play("Three.")
    assert api.run("more", session=session, overrides={"provider": "paid"}).text == "Three."


def test_a_model_alone_moves_a_local_session_only_if_it_is_the_other_providers(ollama, server):
    ollama.play("One.", "Two.")
    session = api.run("task", accept=["local"]).session_id
    result = api.run("more", session=session, model="chatty")
    assert (result.runtime, result.model) == ("ollama", "chatty") and not server.requests
    server.play("Three.")
    assert api.run("more", session=session, model="scripted").runtime == "paid"


def test_a_local_session_follows_the_configured_model(ollama, server):
    configure(model="coder")
    ollama.otherwise = lambda body: "Done."
    session = api.run("task").session_id
    configure(model="chatty")
    assert api.run("more", session=session).model == "chatty"


@pytest.mark.slow
def test_a_session_begun_at_a_local_address_is_not_sent_to_a_metered_provider(ollama, server):
    with ModelServer() as local:
        local.play("One.", "Two.")
        flags = ("--provider", "custom", "--base-url", local.url, "--model", "scripted")
        assert cli(*flags, "task").stdout == "One.\n"
        refused = cli("-c", "more")
        assert refused.returncode == 2 and "--base-url again" in refused.stderr
        assert not server.completions
        assert cli(*flags, "-c", "more").stdout == "Two.\n"
    server.play("Three.")
    assert cli("-c", "--provider", "paid", "more").stdout == "Three.\n"


def test_a_hand_off_never_swaps_a_named_model(ollama, server):
    server.play(Fail(429, error("Spent", "insufficient_quota")))
    assert api.run("task", model="scripted", handoff=True).status == "failed"
    assert not ollama.requests
