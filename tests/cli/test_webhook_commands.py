"""Setting, rotating and removing an app's webhook."""

import base64
import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.cli.main import main
from soba.core.errors import ConfigError
from soba.hub.webhook_settings import _check_url


@pytest.fixture
def app(capsys):
    def command(*words, code=0):
        assert main(["hub", "app", *words]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in words else out

    return command


@pytest.mark.slow
def test_the_secret_is_printed_only_when_the_webhook_is_set(app):
    assert "webhook" not in app("create", "Plain") and "WEBHOOK" not in app("list")
    assert "no webhook" in app("set", "Plain", "--rotate-webhook-secret", code=2)
    url = "https://me:hush@shop.example/hook?token=hush"
    secret = app("create", "Shop", "--webhook", url, "--json")["webhook_secret"]
    assert len(base64.b64decode(secret.removeprefix("whsec_"))) == 32
    shown = app("list") + json.dumps(app("list", "--json")) + app("set", "Shop", "--rate-limit=9")
    assert shown.count("https://shop.example/hook") == 3
    assert "hush" not in shown and "whsec_" not in shown
    moved = app("set", "Shop", "--webhook", "http://localhost:8000/hook")
    assert moved.endswith(f"\nwebhook_secret: {secret}\n")
    assert app("set", "Shop", "--rotate-webhook-secret", "--json")[0]["webhook_secret"] != secret

    assert "https://" in app("create", "Bad", "--webhook", "http://shop.example", code=2)
    app("set", "Shop", "--rate-limit", "1", "--webhook", "", code=2)
    assert [(one["name"], one["rate_limit"], one["webhook"]) for one in app("list", "--json")] == [
        ("Plain", 6000, None),
        ("Shop", 9, "http://localhost:8000/hook"),
    ]
    (removed,) = app("set", "Shop", "--webhook", "none", "--json")
    assert removed["webhook"] is None and "webhook_secret" not in removed


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://me:hush@shop.example/", "must start with https://"),
        ("http://127.0.0.1:hush@shop.example/", "must start with https://"),
        ("http://localhost.shop.example/", "must start with https://"),
        ("shop.example/hush", "takes a URL"),
        ("ftp://127.0.0.1/hush", "takes a URL"),
        ("https:///hush", "takes a URL"),
        ("https://shop.example:99999/hush", "takes a URL"),
        ("https://me:hush/word@shop.example/", "takes a URL"),
        ("https://[::1/hush", "takes a URL"),
        ("https://shop.example/hush\nx", "cannot hold"),
        ("https://me:hush#@shop.example/", "cannot hold"),
        ("https://shop.example/" + "hush" * 500, "at most 2,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_url_is_refused_and_not_quoted(url, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        _check_url(url)
    assert "hush" not in str(caught.value)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*"@:/?[].%é1", "localhost", "::1", "shop.example", "xn--"])))
def test_plain_http_is_accepted_only_if_the_client_would_stay_on_loopback(parts):
    try:
        _check_url(url := "http://" + "".join(parts))
    except ConfigError:
        return
    assert httpx2.URL(url).host in ("localhost", "::1")
