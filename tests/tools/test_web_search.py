import pytest

from support.command import write_json
from support.script import Fail, bash, call

KEY = "tvly-0123456789"


@pytest.fixture(autouse=True)
def tavily(server, monkeypatch):
    monkeypatch.setenv("SOBA_TAVILY_URL", server.origin)


def test_it_is_offered_only_with_a_key(soba, server):
    soba.run("Hi.")
    assert "web_search" not in server.tool_names()
    write_json("~/.soba/credentials.json", {"version": 1, "keys": {"tavily": KEY}})
    soba.run("Hi.")
    assert "web_search" in server.tool_names()


def test_results_are_bounded_and_the_key_goes_to_tavily_alone(soba, server, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", KEY)
    hit = {"url": "https://example.com/a", "title": "A page", "content": KEY + " word" * 9000}
    server.routes["/search"] = {"results": [hit] * 20}
    overrides = {"commandEnv": ["TAVILY_API_KEY"]}
    found, _ = soba.use(call("web_search", query="汉字 & more"), bash("env"), overrides=overrides)
    assert found.count("https://example.com/a\nA page") == 5 and len(found) < 11_000
    assert found.endswith("use web_fetch.]")
    (search,) = [request for request in server.received if request.path == "/search"]
    assert (search.body["query"], search.headers["authorization"]) == (
        "汉字 & more",
        f"Bearer {KEY}",
    )
    assert KEY not in str(server.completions)


@pytest.mark.parametrize(
    ("answer", "told"),
    [(Fail(401), "soba login tavily"), (Fail(432), "spent"), (Fail(200, "<html>"), "failed")],
)
def test_failures_go_back_to_the_model(soba, server, monkeypatch, answer, told):
    monkeypatch.setenv("TAVILY_API_KEY", KEY)
    server.routes["/search"] = answer
    assert told in soba.use(call("web_search", query="a"))[0]
