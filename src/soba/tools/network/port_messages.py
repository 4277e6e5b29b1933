"""What the user and the model are told about a sandboxed server."""

from soba.core.ports import PortNotice, PortStatus

_REASONS = {
    "taken": "another program on the machine is using it",
    "privileged": "only root may listen on it",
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


def news_for_model(status: PortStatus) -> str:
    """A sentence that says whether the user can reach a server."""
    if status.state == "published":
        return f"Port {status.port} is published: the user can reach it at {status.url}."
    return f"The user cannot reach port {status.port}: {_reason(status)}."


def _reason(status: PortStatus) -> str:
    return _REASONS.get(status.state) or status.error or "it is not published"
