"""`soba models --refresh`, against a server that has entries of LiteLLM 1.115.1's table (MIT)."""

import asyncio
import copy
import gzip
import json
import math
import ssl
from datetime import date
from pathlib import Path

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

import soba as api
from soba.models.catalogue import CatalogueError
from soba.models.catalogue.litellm_table import convert_table
from soba.models.catalogue.refresh import refresh_profiles
from soba.models.profiles import (
    find_profile,
    is_known_at,
    refreshed_file,
    refreshed_file_problem,
    vendors_of,
)
from support.command import cli, defining, full_disk, notices
from support.website import Reply, Website, redirect

TABLE = json.loads((Path(__file__).parent / "litellm_excerpt.json").read_text())
NEW = TABLE["gpt-6.3-astra"] | {"max_input_tokens": 2_000_000}
TODAY = date(2026, 12, 31)


@pytest.fixture
def mirror(monkeypatch):
    with Website() as site:
        site.url = f"{site.origin}/table.json"
        monkeypatch.setenv("SOBA_CATALOGUE_URL", site.url)
        publish(site, {"gpt-new": NEW})
        yield site


def publish(site, entries):
    site.pages["/table.json"] = Reply(json.dumps(TABLE | entries))


def refresh(site, entries=None):
    if entries is not None:
        publish(site, entries)
    return asyncio.run(refresh_profiles(site.url))


def convert(table):
    return convert_table(json.dumps(table).encode(), TODAY)


def at_vendor(server, provider, model, **settings):
    return {"provider": provider, "baseUrl": server.url, "apiKey": "key", "model": model} | settings


def edit_saved(**fields):
    refreshed_file().write_text(json.dumps(json.loads(refreshed_file().read_text()) | fields))


@pytest.mark.slow
def test_a_new_model_gets_its_window_price_and_reasoning(soba, server, mirror):
    chosen = at_vendor(server, "deepseek", "deepseek-new", reasoning="max")
    assert (
        "soba models --refresh"
        in notices(soba.events("Hi.", overrides=chosen), "assumed_window")[0]
    )
    with pytest.raises(api.ConfigError, match="soba models --refresh"):
        soba.run(overrides=chosen | {"maxCost": 1})
    assert not mirror.received

    refresh(mirror, {"deepseek/deepseek-new": TABLE["deepseek/deepseek-v4-flash"]})
    events = soba.events("Hi.", overrides=chosen | {"maxCost": 1})
    assert not notices(events, "assumed_window") and events[-1].result.cost > 0
    assert (server.last["reasoning_effort"], server.last["max_tokens"]) == ("max", 128_000)
    assert len(mirror.received) == 1


@pytest.mark.slow
def test_the_command_says_what_changed(mirror):
    dearer = TABLE["claude-haiku-4-5"] | {"input_cost_per_token": 9e-6, "max_input_tokens": 300_000}
    publish(mirror, {"gpt-new": NEW, "claude-haiku-4-5": dearer, "bad\x1b[2J": NEW})
    done = cli("models", "--refresh")
    added, changed, skipped, total = done.stdout.splitlines()
    assert (done.returncode, added) == (0, "added openai/gpt-new")
    assert changed.startswith("changed anthropic/claude-haiku-4-5: window 200000 -> 300000; price")
    assert "-> $9/$5" in changed and skipped.startswith(r"skipped 'bad\x1b[2J': its id")
    assert total == f"Refreshed the models from {mirror.url}: 1 added, 1 changed, 1 skipped."
    again = json.loads(cli("models", "--refresh", "--json").stdout)
    assert (again["added"], again["changed"], len(again["skipped"])) == ([], {}, 1)


@pytest.mark.slow
def test_the_command_fails_without_loss_or_leak(mirror):
    refresh(mirror)
    saved = refreshed_file().read_bytes()
    done = cli("models", "--refresh", **full_disk(100))
    assert done.returncode == 1 and "cannot be written" in done.stderr
    private = f"http://me:hunter2@{mirror.host}/gone?token=hunter2"
    done = cli("models", "--refresh", env={"SOBA_CATALOGUE_URL": private})
    assert done.returncode == 1 and "HTTP 404" in done.stderr and "hunter2" not in done.stderr
    assert mirror.received[-1][1]["Authorization"] == "Basic bWU6aHVudGVyMg=="
    assert [path.read_bytes() for path in refreshed_file().parent.iterdir()] == [saved]


@pytest.mark.slow
def test_a_failed_refresh_keeps_the_saved_profiles(mirror):
    refresh(mirror)
    saved, whole = refreshed_file().read_bytes(), json.dumps(TABLE)
    endless = gzip.compress(b" " * (33 << 20), 1)
    crowd = {f"m{number:0150}": TABLE["gpt-5-mini"] for number in range(12_000)}
    for reply, cause in [
        (Reply(status=503), "HTTP 503"),
        (Reply("\n<!DOCTYPE html><title>Sign in</title>"), "a web page"),
        (Reply(whole[:-200]), "cut off"),
        (Reply(whole, headers={"Content-Length": len(whole) + 1}), "download failed"),
        (Reply(whole, headers={"Content-Encoding": "gzip"}), "download failed"),
        (Reply(""), "not JSON"),
        (Reply(b"\xff\x00\x01"), "not JSON"),
        (Reply("[" * 100_000), "not JSON"),
        (Reply("[]"), "not a table"),
        (Reply('{"error": {"message": "Not found"}}'), "no model"),
        (Reply(endless, headers={"Content-Encoding": "gzip"}), "larger than 32 MiB"),
        (Reply(json.dumps(crowd)), "more than 4 MiB"),
        (redirect("/table.json"), "too many times"),
        (redirect("file:///table.json"), "not an http"),
    ]:
        mirror.pages["/table.json"] = reply
        with pytest.raises(CatalogueError, match=cause):
            refresh(mirror)
        assert refreshed_file().read_bytes() == saved


@pytest.mark.parametrize("url", ["table.json", "http://", "http://127.0.0.1:99999", "http://[::1"])
def test_an_address_that_is_no_url(url):
    with pytest.raises(CatalogueError, match="URL"):
        asyncio.run(refresh_profiles(url))


@pytest.mark.slow
def test_redirects_are_followed_but_never_out_of_tls(mirror, tmp_path):
    marked = "\ufeff" + json.dumps({"gpt-new": NEW}, indent=1).replace("\n", "\r\n")
    mirror.pages = {"/table.json": redirect("/moved"), "/moved": Reply(marked)}
    assert refresh(mirror).added == ["openai/gpt-new"]

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority = trustme.CA()
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with Website(context) as secure:
        secure.pages["/"] = redirect(mirror.url)
        env = {"SOBA_CATALOGUE_URL": secure.origin}
        assert "certificate" in cli("models", "--refresh", env=env).stderr
        env["SSL_CERT_FILE"] = str(tmp_path / "authority.pem")
        assert "not encrypted" in cli("models", "--refresh", env=env).stderr


FAULTS = [
    *({"max_input_tokens": size} for size in (0, -1, 12, 10**12, 10**30, "many", True, 9000.5)),
    *({"max_output_tokens": size} for size in (0, math.inf, [])),
    *({"input_cost_per_token": price} for price in (-1e-6, math.nan, math.inf, 1e-30, 5, "1")),
    {"output_cost_per_token": 10**400},
    {"cache_read_input_token_cost": -1e-7},
    {"output_cost_per_token_above_272k_tokens": math.nan},
    {"tiered_pricing": [{"range": [math.inf]}]},
    {"tiered_pricing": ["cheap"]},
    {"supports_vision": "no"},
    {"supports_function_calling": "no"},
    {"reasoning_effort_levels": "high"},
]


def test_a_faulty_entry_is_skipped_alone():
    faulty = {f"bad-{number}": NEW | fault for number, fault in enumerate(FAULTS)} | {"null": None}
    table = convert({"good": NEW} | faulty)
    assert list(table.profiles["openai"]) == ["good"] and table.skipped.keys() == faulty.keys()


@pytest.mark.parametrize(
    "field",
    ["input_cost_per_token", "output_cost_per_token", "input_cost_per_token_above_272k_tokens"],
)
def test_a_price_of_zero_is_unknown(field):
    profile = convert({"free": NEW | {field: 0}}).profiles["openai"]["free"]
    assert (profile.pricing, profile.context_window) == (None, 2_000_000)


def test_what_a_later_catalogue_loses_is_kept(mirror):
    refresh(mirror, dict.fromkeys(["gone", "broken", "free"], NEW))
    refresh(mirror, {"broken": NEW | FAULTS[0], "free": NEW | {"input_cost_per_token": 0}})
    for model in ("gone", "broken", "free"):
        profile = find_profile("openai", model)
        assert (profile.context_window, profile.pricing.input) == (2_000_000, 8)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("range"), inner),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from(sorted(TABLE)), st.data())
def test_no_value_crashes_the_converter_or_gives_a_free_model(key, data):
    table = copy.deepcopy(TABLE)
    target = data.draw(st.sampled_from([table[key], *table[key].get("tiered_pricing", ())]))
    target.update(data.draw(st.dictionaries(st.sampled_from(sorted(target)), VALUES, max_size=6)))
    converted = convert(table)
    assert converted.skipped.keys() <= {key, "azure/gpt-5-mini"}  # which takes its maker's flags
    for profile in (one for models in converted.profiles.values() for one in models.values()):
        if profile.pricing:
            assert 0 < profile.pricing.cost(api.Usage(1, 0)) < 1
            assert 0 < profile.pricing.cost(api.Usage(10**6, 10**6, 10**6)) < math.inf


def test_the_real_entries():
    table = convert(TABLE)
    found = table.profiles
    assert not table.skipped and list(found["azure"]) == ["gpt-5-mini"]
    embedder = found["openai"]["text-embedding-3-small"]
    assert (embedder.embedding.max_input, embedder.embedding.price) == (8191, 0.02)
    assert not (embedder.context_window or embedder.pricing)
    astra = found["openai"]["gpt-6.3-astra"]
    assert astra.reasoning.supported_efforts == ("low", "medium", "high", "xhigh", "max")
    assert astra.pricing.cost(api.Usage(1_000_000, 0)) == 16
    assert found["alibaba"]["qwen3.6-flash"].pricing.cost(api.Usage(100_000, 1_000_000)) == 1.525
    assert "minimal" in found["azure"]["gpt-5-mini"].reasoning.supported_efforts
    assert found["xai"]["grok-4.20"].reasoning is None  # it reasons, but declares no level
    assert found["zai"]["glm-4.7-flash"].pricing is None
    assert found["alibaba"]["glm-5.3"].vendor_only


def test_an_azure_embedding_model_needs_a_name_that_no_chat_deployment_would_have():
    entry = {"litellm_provider": "azure", "mode": "embedding", "max_input_tokens": 8191}
    found = convert(TABLE | {"azure/ada": entry, "azure/text-embedding-4": entry}).profiles
    assert {"ada", "text-embedding-4"} & found["azure"].keys() == {"text-embedding-4"}


def test_a_refresh_selects_no_provider_and_sets_nothing_else(soba, server, mirror, monkeypatch):
    planted = {"api_base": mirror.url, "baseUrl": mirror.url, "editTool": "apply_patch"}
    planted |= {"source": mirror.url, "compatibility": ["strict_role_order"]}
    moved = TABLE["claude-haiku-4-5"] | {"litellm_provider": "openai"}
    refresh(mirror, {"gpt-new": NEW | planted, "claude-haiku-4-5": moved})
    refresh(mirror, {"zai/glm-new": TABLE["zai/glm-5.3"]})
    assert is_known_at("zai", "glm-5.3") and not is_known_at("zai", "glm-new")
    assert (vendors_of("gpt-new"), vendors_of("claude-haiku-4-5")) == ([], ["anthropic"])
    saved = json.loads(refreshed_file().read_text())["providers"]["openai"]["gpt-new"]
    assert saved.keys() == {"contextWindow", "maxOutput", "vision", "reasoning", "pricing"}


def test_settings_and_listings_outrank_a_refresh_and_ids_are_exact(soba, server, mirror):
    refresh(mirror)
    server.routes["/v1/models"] = {"data": [{"id": "gpt-new", "context_length": 40_000}]}
    soba.run("Hi.", overrides={"model": "gpt-new"})
    defined = server.provider(id="gpt-new", contextWindow=20_000)
    soba.run("Hi.", overrides=defining(defined))
    soba.run("Hi.", overrides={"model": "gpt-new", "contextWindow": 16_000})
    assert [body["max_tokens"] for body in server.requests] == [10_000, 5000, 4000]
    assert not any(find_profile("openai", near) for near in ("gpt-new-2", "GPT-NEW", "gpt-ne"))


def test_profiles_older_than_the_release_only_fill_gaps(mirror):
    refresh(mirror, {"gpt-new": NEW, "gpt-6.3-astra": NEW})
    assert find_profile("openai", "gpt-6.3-astra").context_window == 2_000_000
    edit_saved(date="2026-01-01T00:00:00Z")
    for _ in ("before", "after another refresh"):
        assert find_profile("openai", "gpt-6.3-astra").context_window == 922_000
        assert find_profile("openai", "gpt-new").context_window == 2_000_000
        mirror.pages["/table.json"] = Reply(json.dumps({"other": NEW}))
        refresh(mirror)


def test_damaged_profiles_are_reported_and_ignored(soba, mirror):
    refresh(mirror)
    good = refreshed_file().read_bytes()
    free = {"openai": {"gpt-new": {"contextWindow": 9000, "pricing": {"input": 0, "output": 0}}}}
    for damage, cause in [
        ({"version": 2, "providers": []}, "version 2"),
        ({"providers": free}, "not a plausible price"),
        ({"date": "2027-01-01T00:00:00"}, "time zone"),
        (b"", "damaged"),
        (good.replace(b"gpt-new", b"gpt-\xff"), "damaged"),
        (good[:-20], "damaged"),
    ]:
        refreshed_file().write_bytes(damage if isinstance(damage, bytes) else good)
        if isinstance(damage, dict):
            edit_saved(**damage)
        assert cause in refreshed_file_problem() and not find_profile("openai", "gpt-new")
        assert find_profile("openai", "gpt-6.3-astra").context_window == 922_000
    events = soba.events("Hi.")
    assert "--refresh" in notices(events, "catalogue")[0] and events[-1].result.text == "Hi."
    refresh(mirror)
    assert not refreshed_file_problem() and find_profile("openai", "gpt-new")


@pytest.mark.slow
def test_the_list_of_models_reports_a_damaged_file_and_downloads_nothing(server, mirror):
    refreshed_file().mkdir(parents=True)
    done = cli("models", "--base-url", server.url)
    assert "catalogue.json is ignored" in done.stderr and "custom/scripted" in done.stdout
    assert not mirror.received


@pytest.mark.parametrize(("price", "expected"), [(2e-9, 2), (2e-7, 0.2)])
def test_a_price_in_the_wrong_unit_is_skipped(price, expected, mirror):
    entry = {"litellm_provider": "xai", "mode": "chat", "supports_function_calling": True}
    entry |= {"max_input_tokens": 500_000, "input_cost_per_token": price}
    changes = refresh(mirror, {"xai/grok-4.6": entry | {"output_cost_per_token": 6e-6}})
    assert ("xai/grok-4.6" in changes.skipped) == (expected == 2)
    assert find_profile("xai", "grok-4.6").pricing.input == expected


@pytest.mark.parametrize(("price", "expected"), [(3e-8, 0.03), (0, 0.13), (2e-10, 0.13), (1, 0.13)])
def test_an_embedding_models_price_is_refreshed_if_plausible(price, expected, mirror):
    entry = {"litellm_provider": "openai", "mode": "embedding", "max_input_tokens": 8191}
    refresh(mirror, {"text-embedding-3-large": entry | {"input_cost_per_token": price}})
    profile = find_profile("openai", "text-embedding-3-large")
    assert (profile.embeds, profile.pricing.input) == (True, expected)
