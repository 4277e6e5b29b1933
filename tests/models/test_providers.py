"""The built-in providers: what each needs sent, and what Soba makes of what it lists."""

import json

import pytest

import soba as api
from support import chat, messages, ollama_chat, responses
from support.chat import delta, error
from support.command import cli, configure, defining, notices, write_json
from support.script import Fail, Raw, Turn, call
from support.server import ModelServer

CALL = {"id": "c1", "index": 0, "function": {"name": "search", "arguments": "{}"}}
EFFORTS = {"control": "effort", "supportedEfforts": ["low", "high"]}


@pytest.fixture
def as_vendor(soba, server):
    """Play a script with the scripted server standing in for a built-in provider."""

    def events(provider, model, *script, listed=None, tools=(), **settings):
        if listed is not None:
            server.routes["/v1/models"] = {"data": [{"id": model, **listed}]}
        given = {"provider": provider, "baseUrl": server.url, "apiKey": "key", "model": model}
        return soba.events(*script, overrides=given | settings, tools=tools)

    return events


def replies(server):
    return [message for message in server.last["messages"] if message["role"] == "assistant"]


def models(server, *flags):
    done = cli("models", "--json", "--base-url", server.url, *flags)
    return {model["id"]: model for model in json.loads(done.stdout)}


def test_deepseek_gets_its_reasoning_back_even_when_empty(as_vendor, server):
    usage = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_cache_hit_tokens": 1000}
    last = Raw([delta("stop", content="Done."), {"choices": [], "usage": usage}])
    thought = Turn(reasoning="Hm.", calls=[call("search")], input_tokens=0, output_tokens=0)
    silent = Turn(calls=[call("search", glob="a")], input_tokens=0, output_tokens=0)
    events = as_vendor("deepseek", "deepseek-v4-pro", thought, silent, last, reasoning="off")
    assert [reply["reasoning_content"] for reply in replies(server)] == ["Hm.", ""]
    assert server.last["thinking"] == {"type": "disabled"}
    assert server.last["max_tokens"] == 32_000
    assert events[-1].result.usage.cached_tokens == 1000
    assert 0 < events[-1].result.cost < 0.0001


def test_kimi(as_vendor, server):
    odd = {"type": "object", "properties": {"size": {"enum": [1, 2]}, "any": {}}}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "cached_tokens": 4}
    last = Raw(
        [{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop", "usage": usage}]}]
    )
    tools = [api.Tool("odd", "", odd, print)]
    events = as_vendor("kimi", "kimi-k3", call("search"), last, temperature=0.5, tools=tools)
    assert "temperature" not in server.last and notices(events, "temperature")
    assert "max_completion_tokens" in server.last and "max_tokens" not in server.last
    assert replies(server)[0]["reasoning_content"] == "" and "content" not in replies(server)[0]
    properties = server.last["tools"][-1]["function"]["parameters"]["properties"]
    assert [schema["type"] for schema in properties.values()] == ["integer", "string"]
    assert events[-1].result.usage.cached_tokens == 4


def test_qwen_takes_a_budget(as_vendor, server):
    as_vendor("alibaba", "qwen3.8-max", "Hi.", reasoning=2048)
    assert (server.last["enable_thinking"], server.last["thinking_budget"]) == (True, 2048)


def test_gemini_gets_each_signature_back_and_a_stand_in_for_other_models(as_vendor, soba, server):
    signature = {"google": {"thought_signature": "signed"}}
    signed = Raw(
        [delta(tool_calls=[CALL]), delta(tool_calls=[{"extra_content": signature}]), delta("stop")]
    )
    first = as_vendor("gemini", "gemini-3.8-flash", signed, "Done.")[-1].result
    assert replies(server)[0]["tool_calls"][0]["extra_content"] == signature
    other = {"provider": "gemini", "baseUrl": server.url, "apiKey": "key", "model": "another"}
    soba.run("Again.", overrides=other, session=first.session_id)
    assert "skip_thought_signature_validator" in json.dumps(replies(server)[0])


def test_openrouter(as_vendor, server):
    def detail(**fields):
        return delta(
            reasoning_details=[{"type": "reasoning.text", "format": "anthropic-v1", **fields}]
        )

    sealed = {"type": "reasoning.encrypted", "data": "x"}
    pieces = [detail(text="One "), detail(text="two"), detail(signature="s"), detail(text="bare")]
    pieces += [delta(reasoning_details=[sealed]), delta("tool_calls", tool_calls=[CALL])]
    paid = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 5, "cost": 0.25}}
    listed = {
        "context_length": 1_000_000,
        "top_provider": {"context_length": 200_000, "max_completion_tokens": 4000},
        "reasoning": {"supported_efforts": None, "mandatory": True},
        "pricing": {"prompt": "0.000003", "completion": "0.000015"},
    }
    script = [Raw([*pieces, paid]), Turn("Done.", input_tokens=10**6, output_tokens=0)]
    events = as_vendor("openrouter", "vendor/x", *script, listed=listed, reasoning="xhigh")
    joined, kept = replies(server)[0]["reasoning_details"]
    assert (joined["text"], joined["signature"], kept) == ("One two", "s", sealed)
    assert (server.last["reasoning"], server.last["max_tokens"]) == ({"effort": "xhigh"}, 4000)
    assert events[-1].result.cost == pytest.approx(3.25) and "cache_control" not in server.last
    assert notices(as_vendor("openrouter", "vendor/x", "Hi.", reasoning="none"), "reasoning")


def test_a_gateways_model_may_be_named_after_another_provider(server):
    server.play("One.", "Two.")
    flags = ["--base-url", server.url, "-k", "key", "task"]
    cli("--provider", "openrouter", "-m", "anthropic/x", *flags)
    cli("-m", "openrouter/anthropic/x", *flags)
    assert [body["model"] for body in server.requests] == ["anthropic/x"] * 2
    assert server.last["cache_control"] == {"type": "ephemeral"}


def test_openai_with_only_its_key(monkeypatch):
    with ModelServer(responses) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        server.routes["/v1/models"] = {"data": [{"id": "whisper"}, {"id": "gpt-6-astra"}]}
        server.play(Turn("Hi.", input_tokens=300_000, output_tokens=0))
        done = cli("task", env={"OPENAI_API_KEY": "sk-0123456789"})
    assert (done.returncode, done.stdout) == (0, "Hi.\n")
    assert "Using openai/gpt-6-astra" in done.stderr
    assert "$6.00" in done.stderr  # the price for long requests
    assert server.last["reasoning"] == {"effort": "medium", "summary": "auto"}
    assert server.last["context_management"][0]["compact_threshold"] == 200_000


def test_openai_at_a_host_with_no_responses_route(as_vendor, server):
    events = as_vendor("openai", "scripted", call("search"), "Done.")
    assert events[-1].result.text == "Done."
    assert len(notices(events, "wire")) == 1
    assert [request.path for request in server.received].count("/v1/responses") == 1


def test_a_retired_default_gives_way_to_the_first_listed_model(as_vendor, server):
    server.routes["/v1/models"] = {"data": [{"id": "newer"}, {"id": "newest"}]}
    assert as_vendor("deepseek", None, "Hi.")[-1].result.model == "newer"


def test_a_run_and_an_offer_both_prefer_a_model_with_a_profile(as_vendor, server):
    server.routes["/v1/models"] = {"data": [{"id": "embedding"}, {"id": "deepseek-v4-pro"}]}
    assert as_vendor("deepseek", None, "Hi.")[-1].result.model == "deepseek-v4-pro"
    given = {"provider": "deepseek", "baseUrl": server.url, "apiKey": "key"}
    server.play("Hi.")
    routed = api.run("task", overrides=given, accept=["own-key"], runtimes=["deepseek"])
    assert routed.model == "deepseek-v4-pro"


def test_a_makers_prefix_with_only_openrouters_key_names_the_way(soba, server):
    configure(provider="openrouter", baseUrl=server.url)
    write_json("~/.soba/credentials.json", {"version": 1, "keys": {"openrouter": "saved"}})
    with pytest.raises(api.ConfigError, match=r"(?s)No key for anthropic.* openrouter/anthropic/x"):
        api.run("task", overrides={"model": "anthropic/x"})
    server.play("Hi.")
    assert api.run("task", overrides={"model": "openrouter/anthropic/x"}).model == "anthropic/x"


@pytest.mark.parametrize(
    ("budget", "sent", "limit"),
    [(500, None, 32_000), (31_999, 31_999, 63_999), (64_000, None, 32_000)],
)
def test_a_budget_leaves_room_for_the_answer(budget, sent, limit):
    with ModelServer(messages) as server:
        server.play("Hi.")
        given = {"provider": "anthropic", "baseUrl": server.url, "apiKey": "key"}
        events = []
        given |= {"model": "claude-haiku-4-5", "reasoning": budget}
        api.run("task", overrides=given, on_event=events.append)
    (body,) = server.requests
    assert (body.get("thinking", {}).get("budget_tokens"), body["max_tokens"]) == (sent, limit)
    assert bool(notices(events, "reasoning")) == (not sent)


@pytest.mark.parametrize(
    ("adaptive", "request_", "sent"),
    [
        (True, "high", {"type": "adaptive", "display": "summarized"}),
        (False, 10_000, {"type": "enabled", "budget_tokens": 10_000}),
        (False, "high", None),
    ],
)
def test_anthropic(soba, adaptive, request_, sent):
    kinds = {"adaptive": {"supported": adaptive}, "enabled": {"supported": not adaptive}}
    can = {"thinking": {"types": kinds}, "effort": {"high": {"supported": True}}}
    listed = {"id": "m", "max_input_tokens": 200_000, "max_tokens": 64_000, "capabilities": can}
    with ModelServer(messages) as server:
        server.routes["/v1/models"] = {"data": [listed]}
        server.play(call("search"), "Done.")
        given = {"provider": "anthropic", "baseUrl": server.url, "apiKey": "key", "model": "m"}
        given |= {
            "reasoning": request_,
            "maxOutputTokens": 8000,
            "temperature": 1 if sent else None,
        }
        assert api.run("task", overrides=given).text == "Done.", server.rejections
    messages.check_types(server.last)
    assert server.last.get("thinking") == sent
    assert "cache_control" in server.last and "cache_control" in server.last["system"][0]
    assert server.completions[1].raw.startswith(server.completions[0].raw.removesuffix(b"]}"))
    headers = server.completions[0].headers
    assert headers["x-api-key"] == "key" and "authorization" not in headers


@pytest.fixture
def ollama(monkeypatch):
    with ModelServer(ollama_chat) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.origin.removeprefix("http://"))
        server.routes = ollama_chat.routes(
            embed=["embedding"],
            chatty=["completion"],
            cloud={"capabilities": ["tools"], "remote_host": "https://ollama.com"},
            coder=["completion", "tools", "thinking"],
            tuned={"capabilities": ["tools"], "parameters": "stop x\nnum_ctx    9000"},
        )
        yield server


def test_a_running_ollama_just_works(ollama):
    ollama.play("Hi.")
    done = cli("task")
    assert done.stdout == "Hi.\n" and "Using ollama/coder:latest" in done.stderr
    assert ollama.last["options"]["num_ctx"] == 32_768 and "think" not in ollama.last


def test_ollamas_models(ollama):
    found = {m["id"]: m for m in json.loads(cli("models", "--provider", "ollama", "--json").stdout)}
    assert "embed:latest" not in found
    assert found["tuned:latest"]["context_window"] == 9000
    assert (found["cloud:latest"]["pricing"], found["coder:latest"]["pricing"]["input"]) == (
        None,
        0,
    )


def test_ollama_is_sent_only_what_a_model_can_take(ollama):
    ollama.play("One.", "Two.")
    seen = []
    api.run("task", overrides={"model": "ollama/chatty", "reasoning": "on"}, on_event=seen.append)
    assert not {"tools", "think"} & ollama.last.keys()
    assert notices(seen, "no_tools") and notices(seen, "reasoning")
    api.run(
        "task", overrides={"model": "ollama/coder", "reasoning": "off", "contextWindow": 50_000}
    )
    assert (ollama.last["think"], ollama.last["options"]["num_ctx"]) == (False, 50_000)


def test_ollama_with_no_local_model_that_calls_tools_is_not_chosen(ollama):
    ollama.routes["/api/tags"] = {"models": [{"name": "chatty:latest"}, {"name": "cloud:latest"}]}
    done = cli("task")
    assert done.returncode == 2 and "soba login" in done.stderr and not ollama.requests


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("box.lan", "http://box.lan:11434"),
        ("https://box.lan/ollama", "https://box.lan/ollama"),
        ("[::1]:9", "http://[::1]:9"),
    ],
)
def test_ollama_host(host, address):
    shown = cli("provider", "show", "ollama", env={"OLLAMA_HOST": host}).stdout
    assert json.loads(shown)["baseUrl"] == address


def test_each_limit_comes_from_the_first_source_that_has_it(server):
    routed = {"context_length": 4, "top_provider": {"context_length": 3}}
    server.routes["/v1/models"] = {
        "data": [
            {"id": "served", "max_model_len": 2, **routed},
            {"id": "routed", **routed},
            {"id": "gpt-6-sol", "context_length": 4},
            {"id": "gpt-6-astra"},
            {"id": "gpt-6-astra-128k", "meta": None, "context_length": "many"},
            "junk",
        ]
    }
    found = models(server, "-k", "key")
    assert [(m["context_window"], m["assumed"]) for m in found.values()] == [
        *((size, False) for size in (2, 3, 4, 922_000)),
        (32_768, True),
    ]
    assert all(model["pricing"] is None for model in found.values())
    assert models(server, "--context-window", 1)["served"]["context_window"] == 1
    assert "~32.8k" in cli("models", "--base-url", server.url).stdout


@pytest.mark.parametrize(
    ("route", "answer", "window", "assumed"),
    [
        ("/props", {"default_generation_settings": {"n_ctx": 2048}}, 2048, False),
        (
            "/api/v1/models",
            {
                "models": [
                    {
                        "key": "m",
                        "max_context_length": 9,
                        "loaded_instances": [{"config": {"context_length": 7}}],
                    }
                ]
            },
            7,
            False,
        ),
        ("/api/ps", {"models": [{"name": "m", "context_length": 8192}]}, 8192, False),
        ("/api/ps", {"models": []}, 4096, True),
    ],
)
def test_local_servers_say_their_window_on_routes_of_their_own(
    server, route, answer, window, assumed
):
    server.routes = {
        "/v1/models": {"data": [{"id": "m", "meta": {"n_ctx_train": 99}}]},
        route: answer,
    }
    found = models(server)["m"]
    assert (found["context_window"], found["assumed"]) == (window, assumed)


def test_discovery_is_skipped_when_limits_are_known_and_else_done_once(soba, server):
    soba.run("Hi.", overrides=defining(server.provider()))
    assert [request.method for request in server.received] == ["POST"]
    soba.run("Hi.")
    soba.run("Hi.")
    assert [request.method for request in server.received].count("GET") == 1


def test_failed_discovery_is_a_notice_and_the_window_is_assumed(soba, server):
    server.routes["/v1/models"] = Fail(500)
    events = soba.events("Hi.")
    assert events[-1].result.text == "Hi."
    assert notices(events, "discovery") and "~32768" in notices(events, "assumed_window")[0]


def test_an_unknown_price_is_not_zero(soba, server):
    assert soba.run("Hi.").cost == 0
    assert soba.run("Hi.", overrides={"apiKey": "key"}).cost is None
    server.play("Hi.")
    assert "cost unknown" in soba("-k", "key", "task").stderr


@pytest.mark.parametrize("request_", ["medium", "max", "on", 1000])
def test_an_undeclared_request_falls_back_to_the_default_and_never_nearby(soba, server, request_):
    provider = server.provider(reasoning=EFFORTS)
    events = soba.events("Hi.", overrides=defining(provider, reasoning=request_))
    assert "only low, high" in notices(events, "reasoning")[0]
    assert not [key for key in server.last if "reason" in key or "think" in key or "kwargs" in key]


def test_a_rejected_control_is_dropped_once(soba, server):
    refusal = Fail(400, error("Unsupported parameter: reasoning_effort"))
    overrides = defining(server.provider(reasoning=EFFORTS), reasoning="high")
    events = soba.events(refusal, refusal, overrides=overrides)
    assert [body.get("reasoning_effort") for body in server.requests] == ["high", None]
    assert "rejected" in notices(events, "reasoning")[0] and events[-1].result.status == "failed"


def test_compatibility(soba, server, workspace):
    (workspace / "AGENTS.md").write_text("A rule")
    flags = ["single_system_message", "prefer_max_completion_tokens"]
    server.otherwise = lambda body: call("search")
    soba.run(overrides=defining(server.provider(compatibility=flags), extraInstructions=["More"]))
    assert [m["role"] for m in server.last["messages"]].count("system") == 1
    assert "max_completion_tokens" in server.last and "max_tokens" not in server.last


def test_reasoning_that_is_refused_on_its_return_is_left_out():
    with ModelServer(responses) as server:
        refusal = Fail(400, error("The encrypted content could not be verified"))
        server.play(Turn(reasoning="Hm.", calls=[call("search")]), refusal, "Done.")
        assert api.run("task", overrides=defining(server.provider())).text == "Done."
    assert "sealed" not in json.dumps(server.last)


PLANTED = "sk-planted-0123456789abcdef"


@pytest.mark.parametrize("wire", [chat, responses, messages, ollama_chat], ids=lambda w: w.ADAPTER)
@pytest.mark.slow
def test_a_planted_key_shows_nowhere(wire, home, workspace, tmp_path):
    (workspace / "AGENTS.md").write_text(f"Use {PLANTED}")
    (workspace / ".env").write_text(f"KEY={PLANTED}")
    echo = wire.error(f"{'x ' * 240}bad {PLANTED} and Bearer {PLANTED}")
    at_once = {"retry-after": "0"}
    scripts = [
        [Fail(401, echo)],
        [Fail(500, f"Bad {PLANTED}", at_once), Fail(429, echo, at_once), Fail(400, echo)],
        [Fail(200, wire.error(f"invalid_request {PLANTED}"))],
        [Fail(302, headers={"location": f"http://127.0.0.1:9/{PLANTED}?key={PLANTED}"})],
        [
            [call("read", path=".env"), call("bash", command="env; cat .env ~/.soba/*.json")],
            "Done.",
        ],
    ]
    outputs = []
    with ModelServer(wire) as mine, ModelServer() as other:
        mine.routes = dict.fromkeys(["/v1/models", "/api/tags"], Fail(500, echo))
        keyed = {**mine.provider(contextWindow=None), "apiKeyEnv": "LAB_KEY"}
        settings = defining(keyed, other.provider("other"), logging="full", commandEnv=["LAB_KEY"])
        configure(**settings, apiKey=PLANTED)
        env = {"LAB_KEY": PLANTED}
        for number, script in enumerate(scripts):
            mine.play(*script)
            mode = "--json" if number % 2 else "--debug"
            outputs.append(cli(mode, f"task {PLANTED}", env=env))
        other.play("Elsewhere.")
        outputs.append(cli("-c", "--provider", "other", "task", env=env))
        assert outputs[-1].stdout == "Elsewhere.\n"
    commands = [["config", "show"], ["provider", "show", "lab"], ["models"], ["login", PLANTED]]
    outputs += [cli(*command, env=env) for command in commands if wire is chat]

    assert all(PLANTED in str(request.headers) for request in mine.completions)
    stored = [path for path in (home / ".soba").rglob("*.json*") if path.name != "config.json"]
    places = [
        *(done.stdout + done.stderr for done in outputs),
        *(path.read_text() for path in stored),
        *(request.raw.decode() for request in mine.received),
        *map(str, other.received),
    ]
    assert [place for place in places if PLANTED[:14] in place] == []


def test_the_order_of_credentials(soba, server, monkeypatch):
    def sent(**overrides):
        soba.run("Hi.", overrides={"provider": "lab", **overrides})
        return server.completions[-1].headers["authorization"].removeprefix("Bearer ")

    settings = defining({**server.provider(), "apiKeyEnv": "LAB_KEY"})
    configure(**settings)
    with pytest.raises(api.ConfigError, match="Set LAB_KEY, or run: soba login lab"):
        sent()
    write_json("~/.soba/credentials.json", {"version": 1, "keys": {"lab": "saved"}})
    assert sent() == "saved"
    configure(**settings, apiKey="file")
    assert sent() == "file"
    monkeypatch.setenv("LAB_KEY", "variable")
    assert sent() == "variable"
    monkeypatch.setenv("SOBA_API_KEY", "soba")
    assert (sent(), sent(apiKey="flag")) == ("soba", "flag")


def test_an_address_given_over_a_vendor_says_where_its_key_goes(soba, server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "the-vendors-key")
    configure(provider="deepseek")
    assert "--provider custom" in notices(soba.events("Hi."), "address")[0]
    soba.run("Hi.", overrides={"provider": "custom", "baseUrl": server.url, "model": "deepseek/r1"})
    assert server.last["model"] == "deepseek/r1"
    assert "authorization" not in server.completions[-1].headers
    assert PLANTED not in cli(f"--apikey={PLANTED}", "task").stderr
