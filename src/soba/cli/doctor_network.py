"""The part of `soba doctor` that says which hosts commands can reach."""

import msgspec

from soba.config.host_entries import parse_entry
from soba.config.runtime_registry import runtime_entries
from soba.config.settings import Settings
from soba.policy.hosts import closed_network_reason
from soba.policy.modes import LEVELS
from soba.sandbox.backend import SandboxBackend, SandboxUnavailable
from soba.sandbox.backend_selection import create_network
from soba.sandbox.profile import SandboxProfile
from soba.tools.network.upstream import configured_proxy


class NetworkReport(msgspec.Struct):
    """The state of the network, for sandboxed commands under Soba's own loop."""

    proxy: bool
    """Whether they can reach the allowed hosts."""
    summary: str
    allow: list[str]
    publish: bool | list[int]
    notes: list[str]


def check_network(
    settings: Settings, backend: SandboxBackend | None, profile: SandboxProfile
) -> NetworkReport:
    """Try out what the proxy needs. It contacts no host."""
    level, allow = LEVELS[settings.permissions], settings.network.allow
    has_proxy = False
    if not level.restricted:
        summary = "Open: in full mode network.allow does not apply."
    elif not backend:
        summary = "Open to every command that you allow: network.allow needs a sandbox."
    elif reason := _no_proxy_reason(backend, profile):
        summary = f"Closed: commands cannot use network.allow, as {reason}."
    elif reason := closed_network_reason(level, confined=False):
        summary = f"Closed. {reason}"
    else:
        has_proxy = True
        summary = "Commands reach the allowed hosts through Soba's proxy. Any other host asks."
    notes = _upstream_notes() if has_proxy else []
    publish = settings.network.publish
    if publish and backend and level.restricted:
        if backend.localhost == "shared":
            notes.append(f"No port is published, as no server can listen under {backend.name}.")
        elif not has_proxy:
            notes.append("No port is published while the network is closed.")
    if not has_proxy and level.restricted and level.can_write:
        notes.append("web_fetch still follows network.allow.")
    for runtime in runtime_entries(settings).values():
        if level.restricted and (allow or settings.runtime == runtime.id):
            how = "have no network in its sandbox" if runtime.sandboxes_commands else "ask first"
            notes.append(f"Under {runtime.name}, network.allow is not applied: its commands {how}.")
    entries = list(dict.fromkeys(str(parse_entry(entry)) for entry in allow))
    ports = publish if isinstance(publish, bool) else list(publish)
    return NetworkReport(has_proxy, summary, entries, ports, notes)


def format_network(report: NetworkReport) -> list[str]:
    """The report's lines."""
    lines = [report.summary]
    if report.allow or report.proxy:
        lines.append(f"network.allow: {', '.join(report.allow) or 'empty'}")
    if report.publish:
        ports = "every port" if report.publish is True else ", ".join(map(str, report.publish))
        lines.append(f"network.publish: {ports}")
    return ["Network:", *(f"  {line}" for line in (*lines, *report.notes))]


def _no_proxy_reason(backend: SandboxBackend, profile: SandboxProfile) -> str | None:
    if backend.localhost == "shared":
        return None
    try:
        network = create_network(backend, profile)
        try:
            network.open_socket().close()
        finally:
            network.close()
    except (SandboxUnavailable, OSError) as error:
        return str(error) if backend.localhost == "none" else f"they have no network ({error})"
    return None


def _upstream_notes() -> list[str]:
    notes = []
    for scheme in ("http", "https"):
        try:
            if proxy := configured_proxy(scheme):
                notes.append(f"The proxy chains to {proxy.destination} ({proxy.variable}).")
        except ValueError as error:
            notes.append(f"{error}, so connections that need it fail.")
    return list(dict.fromkeys(notes))
