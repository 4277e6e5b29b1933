"""Running Soba as its users do."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pexpect

import soba


def cli(*arguments, stdin="", env=None, **options):
    """Run `soba` with exactly these arguments. No outcome may be a traceback."""
    done = subprocess.run(
        ["soba", *map(str, arguments)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
        timeout=100,
        start_new_session=True,  # away from the terminal that runs the tests
        **options,
    )
    assert "\nTraceback" not in f"\n{done.stderr}" or "--debug" in arguments, done.stderr
    return done


def full_disk(size):
    """Keywords for `cli` with which no file can grow past `size` bytes."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        # Python would leave a cut-off .pyc, which fails every later import.
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def terminal(*arguments, size=(24, 100)):
    """Start `soba` in a pseudo-terminal."""
    return pexpect.spawn(
        "soba",
        list(map(str, arguments)),
        env=os.environ | {"TERM": "xterm-256color"},
        encoding="utf-8",
        dimensions=size,
        timeout=30,
    )


def events_of(done):
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def write_json(path, value):
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def configure(**settings):
    """Write the user's configuration file."""
    return write_json("~/.soba/config.json", settings)


class Soba:
    """Soba, pointed at a scripted server."""

    def __init__(self, server):
        self.server = server
        self.flags = ["--base-url", server.url, "--model", "scripted"]

    def __call__(self, *arguments, **options):
        return cli(*self.flags, *arguments, **options)

    def terminal(self, *arguments, **options):
        return terminal(*self.flags, *arguments, **options)

    def options(self, overrides=None, **options):
        """Keywords for `soba.run` or `soba.open_session`."""
        endpoint = {"baseUrl": self.server.url, "model": "scripted"}
        if "provider" in (overrides or {}):
            endpoint = {}
        return {"overrides": endpoint | (overrides or {}), **options}

    def run(self, *script, prompt="Do the task", **options):
        """Play `script` through the Python API, and return the result."""
        self.server.play(*script)
        return soba.run(prompt, **self.options(**options))

    def use(self, *calls, **options):
        """Have the model make `calls`, one a turn, and return what each gave back to it."""
        result = self.run(*calls, "Done.", **options)
        assert result.status == "completed", result.error
        return self.server.tool_results()

    def events(self, *script, **options):
        """Play `script` through the Python API, and return every event."""
        seen = []
        self.run(*script, on_event=seen.append, **options)
        return seen


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def notices(events, code):
    return [event.message for event in of_type(events, "notice") if event.code == code]


def defining(*providers, **settings):
    """Settings that define `providers`, with the first of them active."""
    return {"provider": providers[0]["id"], "registry": {"customProviders": providers}, **settings}
