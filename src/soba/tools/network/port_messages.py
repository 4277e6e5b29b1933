"""What the user and the model are told about a sandboxed server."""

from collections.abc import Iterable

from soba.core.messages import Message, UserMessage
from soba.core.ports import PortNotice, PortStatus

_REASONS = {
    "taken": "another program on the machine is using it",
    "listed": "`network.allow` lists it as a service on the machine",
    "closed": "no port is published in read-only mode",
}


def notice_for_user(status: PortStatus) -> PortNotice:
    """The notice that a server is listening, with its URL or the reason why it has none."""
    port, who = status.port, f"Job {status.job}" if status.job else "A command"
    listening = f"{who} is listening on port {port}"
    if status.state == "published":
        message = f"{listening}. It is published at {status.url}"
        return PortNotice(code="port_published", message=message, port=port)
    if status.state == "private":
        message = f"{listening}, inside the sandbox. To reach it, add it to `network.publish`."
        return PortNotice(code="port_private", message=message, port=port)
    message = f"{listening}, which cannot be published: {_reason(status)}."
    return PortNotice(code="port_not_published", message=message, level="warning", port=port)


def refusal(status: PortStatus) -> str:
    """A sentence that says why a port cannot be published."""
    return f"Port {status.port} cannot be published: {_reason(status)}."


def note_for_model(
    statuses: Iterable[PortStatus], messages: Iterable[Message]
) -> UserMessage | None:
    """A note on whether the user can reach the jobs' servers, where `messages` do not say so.

    What the model knows is read from its conversation, so what a compaction drops is said again.
    """
    told: dict[str, str] = {}
    for message in messages:
        if isinstance(message, UserMessage):
            told.update(message.facts)
    sentences, facts = [], []
    for status in statuses:
        topic = f"port {status.port} of job {status.job}"
        if not status.job or status.state == told.get(topic):
            continue
        facts.append((topic, status.state))
        if status.state == "published":
            sentences.append(f"Port {status.port} is published: the user can open {status.url}.")
        elif status.state == "private":
            sentences.append(
                f"The user cannot reach port {status.port} until they publish it. "
                "Soba has told them how."
            )
        else:
            sentences.append(f"The user cannot reach port {status.port}: {_reason(status)}.")
    if not facts:
        return None
    return UserMessage(f"[Soba: {' '.join(sentences)}]", author="soba", facts=tuple(facts))


def _reason(status: PortStatus) -> str:
    return _REASONS.get(status.state) or status.error or "it is not published"
