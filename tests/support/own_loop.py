"""Soba's own loop, behind the same harness as the agents' command lines."""

from support.chat import SPENT
from support.command import configure, defining
from support.script import bash, call
from support.server import ModelServer


class Harness:
    runtime = "lab"
    shell = staticmethod(bash)

    def __init__(self, monkeypatch):
        self.server = ModelServer()
        self.play = self.server.play
        self._monkeypatch = monkeypatch

    def __enter__(self):
        self.server.__enter__()
        configure(**defining({**self.server.provider(), "apiKeyEnv": "LAB_KEY"}))
        self._monkeypatch.setenv("LAB_KEY", "a-made-up-key")
        return self

    def __exit__(self, *exception):
        self.server.__exit__()

    def edit(self, path, old, new):
        return call("edit", path=path, old=old, new=new)

    def app_tool(self, name, /, **arguments):
        return call(name, **arguments)

    def plan_limit(self):
        return SPENT

    def sign_out(self):
        self._monkeypatch.delenv("LAB_KEY")
