"""Defining sub-agents, and scripting a model that serves both a parent and its children."""

from pathlib import Path

from support.script import call


def task(prompt="The child's task", agent=None):
    return call("task", prompt=prompt, **({"agent": agent} if agent else {}))


def define(name, prompt="", folder="~/.soba/agents", **fields):
    path = Path(folder, f"{name}.md").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{key}: {value}" for key, value in ({"description": "Helps."} | fields).items()]
    path.write_text("\n".join(["---", *lines, "---", prompt]))
    return path


def is_child(body):
    return "You are a sub-agent" in body["messages"][0]["content"]


def prompt_of(body):
    return next(message["content"] for message in body["messages"] if message["role"] == "user")


def child_events(events, kind):
    wrapped = (event.event for event in events if event.type == "child_event")
    return [event for event in wrapped if event.type == kind]
