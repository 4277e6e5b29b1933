"""`soba doctor`: the sandbox in force, what it cannot enforce, and the user's set-up."""

import os
import tempfile
from pathlib import Path

import msgspec

from soba.cli.arguments import CommandParser, add_setting_flags, load_config
from soba.cli.doctor_acp_agents import AcpAgentReport, find_acp_agents, format_acp_agents
from soba.cli.doctor_environment import format_withheld_variables
from soba.cli.doctor_language_servers import (
    ServerReport,
    find_language_servers,
    format_language_servers,
)
from soba.cli.doctor_network import NetworkReport, check_network, format_network
from soba.cli.doctor_private_files import (
    PrivateFilesReport,
    check_private_files,
    format_private_files,
)
from soba.cli.doctor_setup import check_setup, format_setup
from soba.cli.output import print_json
from soba.config.loader import Config
from soba.config.settings import Mode
from soba.config.withheld_variables import WithheldVariables, find_withheld_variables
from soba.core.text import strip_control_characters
from soba.policy.modes import LEVELS
from soba.sandbox.backend import GUARANTEES, Gap, SandboxBackend
from soba.sandbox.backend_selection import requested_backend, select_backend
from soba.sandbox.installation_protection import source_in
from soba.sandbox.profile import profile_for
from soba.sandbox.workspace import Workspace, credential_paths
from soba.session.setup_report import SetupReport


class _Promise(msgspec.Struct):
    id: str
    promise: str
    enforced: bool
    gaps: list[str]


class _Report(msgspec.Struct):
    backend: str
    detail: str
    permissions: Mode
    others: dict[str, str]
    promises: list[_Promise]
    limits: tuple[str, ...]
    network: NetworkReport
    private_files: PrivateFilesReport
    language_servers: list[ServerReport]
    withheld_variables: WithheldVariables
    setup: SetupReport
    acp_agents: list[AcpAgentReport]


def main(arguments: list[str]) -> int:
    """Print the report, as text or JSON, and return the exit code."""
    parser = CommandParser(
        prog="soba doctor",
        description="Say which sandbox is in force, what it cannot enforce, which instructions, "
        "skills and commands are loaded, and which language servers are configured or could be.\n"
        "With --live, try the model instead. It takes a run's flags, such as --model.",
        conflict_handler="resolve",
    )
    add_setting_flags(parser, hidden=True)
    parser.add_argument("--workspace", default=".", metavar="DIR", help="the folder to try it in")
    parser.add_argument("--config", metavar="FILE", help="a further configuration file")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--live", action="store_true", help="spend a few stated tokens to try the model"
    )
    parsed = parser.parse_args(arguments)
    if parsed.live:
        from soba.cli.doctor_live import LiveDoctor

        return LiveDoctor(load_config(parsed), as_json=parsed.json).run()
    report = _build_report(load_config(parsed))
    if parsed.json:
        print_json(report, indent=2)
    else:
        print(_format_report(report))
    return 0


def _build_report(config: Config) -> _Report:
    hidden = (*credential_paths(), config.home.config, config.home.state)
    with tempfile.TemporaryDirectory(prefix="soba-") as temp:
        workspace = Workspace(config.workspace, Path(os.path.realpath(temp)), hidden=hidden)
        profile = profile_for(workspace)
        choice = select_backend(profile, requested_backend())
        network = check_network(config.settings, choice.backend, profile)
    backend = choice.backend
    gaps = backend.gaps() if backend else [(name, "There is no sandbox.") for name in GUARANTEES]
    gaps += _installation_gaps(backend, workspace) if backend else []
    promises = []
    for name, promise in GUARANTEES.items():
        own = [gap for broken, gap in gaps if broken == name]
        promises.append(_Promise(name, promise, not own, own))
    return _Report(
        backend=backend.name if backend else "none",
        detail=backend.detail if backend else "every command asks",
        permissions=config.settings.permissions,
        others=choice.others,
        promises=promises,
        limits=backend.limits if backend else (),
        network=network,
        private_files=check_private_files(config, backend.name if backend else "none"),
        language_servers=find_language_servers(config),
        withheld_variables=find_withheld_variables(config),
        setup=check_setup(config),
        acp_agents=find_acp_agents(config.settings),
    )


def _installation_gaps(backend: SandboxBackend, workspace: Workspace) -> list[Gap]:
    """Return the gaps that come from Soba being installed inside the workspace."""
    gaps = [
        f"Soba runs from {path}, which {backend.name} cannot close: a command can plant code "
        "there that Soba imports. Install bubblewrap, or install Soba outside the workspace."
        for path in workspace.installed
        if not backend.can_protect_subpaths
    ]
    source = source_in(workspace.folders)
    if source and not any(map(source.is_relative_to, workspace.installed)):
        gaps.append(
            f"Its source, {source}, can be edited. A session keeps the code that it started with, "
            "but the next one, and the process of an embedded model, run the edited code."
        )
    return [("soba", gap) for gap in gaps]


def _format_report(report: _Report) -> str:
    lines = [f"Sandbox: {report.backend} ({report.detail})"]
    lines += [f"  not {name}: {reason}" for name, reason in report.others.items()]
    restricted = LEVELS[report.permissions].restricted
    caveat = "" if restricted else ", so commands run unasked and with no sandbox"
    lines.append(f"Permissions: {report.permissions}{caveat}")
    if enforced := [promise for promise in report.promises if promise.enforced]:
        lines += ["", "Enforced:", *(f"  {promise.promise}." for promise in enforced)]
    if report.backend == "none":
        lines += ["", "Not enforced:", *(f"  {promise.promise}." for promise in report.promises)]
    else:
        lines += ["", "Enforced, but for what is listed under each:"]
        for promise in report.promises:
            if promise.gaps:
                lines += [f"  {promise.promise}.", *(f"    - {gap}" for gap in promise.gaps)]
        lines += ["", "Inside it:", *(f"  {limit}" for limit in report.limits)]
    lines += ["", *format_network(report.network)]
    lines += ["", *format_withheld_variables(report.withheld_variables)]
    lines += format_private_files(report.private_files)
    lines += ["", *format_setup(report.setup)]
    can_start = report.backend != "none" or not restricted
    lines += ["", *format_language_servers(report.language_servers, can_start=can_start)]
    lines += format_acp_agents(report.acp_agents)
    return strip_control_characters("\n".join(lines))
