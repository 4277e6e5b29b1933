"""Hooks as users configure them, and runs that have them."""

import json
import shlex
from pathlib import Path

import soba
from support.script import call


def group(*commands, matcher="", **fields):
    """One entry of an event's list."""
    hooks = [{"type": "command", "command": command, **fields} for command in commands]
    return {"matcher": matcher, "hooks": hooks}


def printing(answer=None, **event_fields):
    """A command that gives a JSON answer."""
    answer = (answer or {}) | ({"hookSpecificOutput": event_fields} if event_fields else {})
    return f"printf %s {shlex.quote(json.dumps(answer))}"


def recording():
    """A command that adds its input to those that `recorded` returns."""
    return f"cat >> {Path.home()}/inputs"


def recorded():
    path = Path.home() / "inputs"
    return (
        [json.loads(line) for line in path.read_text().split("\n") if line] if path.exists() else []
    )


def run(agent, *script, settings=None, mode="full", prompt="Do the task", **options):
    """Play `script` on a runtime's harness with the setting `hooks`, and return every event."""
    events = []
    agent.play(*script)
    overrides = {"runtime": agent.runtime, "permissions": mode, "hooks": settings or {}}
    overrides |= options.pop("overrides", {})
    soba.run(prompt, overrides=overrides, on_event=events.append, **options)
    return events


def sent(agent, number=-1):
    """One request to the model, as text."""
    return json.dumps(agent.server.requests[number], ensure_ascii=False)


def write(agent, path, content):
    """The call with which a runtime creates a file."""
    if agent.runtime == "codex":
        return agent.patch(f"*** Add File: {path}", *(f"+{x}" for x in content.splitlines()))
    if agent.runtime == "claude-code":
        return call("Write", file_path=str(Path(path).absolute()), content=content)
    return call("write", path=path, content=content)


def edit(agent, path, old, new):
    """The call with which a runtime edits a file, without reading it first."""
    steps = agent.edit(path, old, new)
    return steps[-1] if isinstance(steps, tuple) else steps
