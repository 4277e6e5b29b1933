"""Explaining a command's failure by the difference between its localhost and the machine's."""

import re
from collections.abc import Set

from soba.sandbox.network_namespace import NetworkNamespace

_LOCALHOST = r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|::1)"
# As in `localhost:5432`, `('::1', 5432)`, `"127.0.0.1", port 5432` and `localhost -p 5432`. The
# last row is the name of PostgreSQL's Unix socket, which its clients try if they get no host.
_LOCAL_PORT = re.compile(
    rf"(?i)(?:{_LOCALHOST}[^\w\n]{{1,5}}(?:port[^\w\n]{{1,2}}|p ?)?"
    r"|\.s\.PGSQL\.)(\d{2,5})(?![\d.]\d|\w)"
)
_ANY_PORT = re.compile(r"(?i)(?:port[^\w\n]{1,3}|\s-p ?|:)(\d{1,5})(?![\d.]\d|\w)")
_REFUSED = ("connection refused", "econnrefused", "failed to connect", "n't connect", "not connect")
_IN_USE = ("already in use", "eaddrinuse")
_MAX_HINTS = 3


def mentioned_local_ports(text: str) -> list[int]:
    """The ports that `text` gives with an address of localhost, in order and once each."""
    return list(dict.fromkeys(map(int, _LOCAL_PORT.findall(text))))


def unlisted_port_hints(
    command: str, output: str, network: NetworkNamespace, listed: Set[int], *, failed: bool
) -> list[str]:
    """Name the machine's services that a command seems to have tried, and that are not listed."""
    lowered = output.lower()
    if any(clue in lowered for clue in _REFUSED) or (failed and ".s.pgsql." in lowered):
        ports = mentioned_local_ports(f"{output}\n{command}")
    else:  # as with `curl -s`
        ports = mentioned_local_ports(command) if failed else []
    if not (ports := [port for port in ports if port not in listed]):
        return []
    from soba.tools.network.listeners import MACHINE_NETWORK, find_listeners

    on_machine = find_listeners(MACHINE_NETWORK)
    if not (ports := [port for port in ports if port in on_machine]):
        return []
    in_sandbox = find_listeners(network.proc_folder())
    return [
        f"The sandbox may have caused a failure: a service listens on the user's localhost:{port}, "
        "but commands have a localhost of their own. If the task needs that service, the user can "
        f"pass `--allow-host localhost:{port}`, or you can run this again with `escalate`."
        for port in ports
        if port not in in_sandbox
    ][:_MAX_HINTS]


def port_in_use_hints(command: str, output: str, forwarded: Set[int]) -> list[str]:
    """Explain that a server could not bind a port, if that may be a forwarded one."""
    if not (forwarded and any(clue in output.lower() for clue in _IN_USE)):
        return []
    named = set(map(int, _ANY_PORT.findall(output) + re.findall(r"\b\d{2,5}\b", command)))
    return [
        f"Port {port} leads to the user's own localhost:{port} (`network.allow`), so a sandboxed "
        "server cannot use it. Choose another port."
        for port in sorted(named & forwarded)
    ][:_MAX_HINTS]
