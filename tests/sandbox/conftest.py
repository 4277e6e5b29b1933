"""Runs each test in this folder under both Linux back ends."""

import functools
import json

import pytest

from support.command import cli
from support.programs import lacking


@functools.cache
def works(name):
    return json.loads(cli("doctor", "--json", env={"SOBA_SANDBOX": name}).stdout)["backend"] == name


@pytest.fixture(params=["bubblewrap", "landlock"], autouse=True)
def backend(request, monkeypatch, home):
    if not works(request.param):
        lacking(f"{request.param} does not work here")
    monkeypatch.setenv("SOBA_SANDBOX", request.param)
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    return request.param
