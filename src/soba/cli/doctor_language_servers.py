"""The part of `soba doctor` about language servers: those configured, and those that could be."""

import json
import os
import shlex
import shutil

import msgspec

from soba.config.loader import Config
from soba.config.settings import LanguageServerSettings

_PYTHON = (".py", ".pyi")
_TYPESCRIPT = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")

# For each language, the first that is on PATH is suggested.
_KNOWN_SERVERS = {
    "python": [
        LanguageServerSettings(command="ty", args=("server",), extensions=_PYTHON),
        LanguageServerSettings(
            command="basedpyright-langserver", args=("--stdio",), extensions=_PYTHON
        ),
        LanguageServerSettings(command="pyright-langserver", args=("--stdio",), extensions=_PYTHON),
    ],
    "typescript": [
        LanguageServerSettings(
            command="typescript-language-server", args=("--stdio",), extensions=_TYPESCRIPT
        )
    ],
    "go": [LanguageServerSettings(command="gopls", extensions=(".go",))],
    "rust": [LanguageServerSettings(command="rust-analyzer", extensions=(".rs",))],
    "c": [LanguageServerSettings(command="clangd", extensions=(".c", ".h", ".cc", ".cpp", ".hpp"))],
}


class ServerReport(msgspec.Struct):
    """A configured server, or a suggested one, which has the command that configures it."""

    name: str
    command: str
    extensions: tuple[str, ...]
    path: str | None
    """Where its program is, or None if it was not found."""
    configure: str | None = None


def find_language_servers(config: Config) -> list[ServerReport]:
    """List the configured servers, then known ones for other languages. None is started."""
    configured = config.settings.language_servers
    reports = [_report(name, server, config) for name, server in configured.items()]
    served = {extension.lower() for one in configured.values() for extension in one.extensions}
    for name, candidates in _KNOWN_SERVERS.items():
        server = next((one for one in candidates if shutil.which(one.command)), None)
        if server and name not in configured and server.extensions[0] not in served:
            report, value = _report(name, server, config), json.dumps(msgspec.to_builtins(server))
            report.configure = shlex.join(
                ["soba", "config", "set", f"languageServers.{name}", value]
            )
            reports.append(report)
    return reports


def format_language_servers(reports: list[ServerReport], *, can_start: bool) -> list[str]:
    """The lines of the report. `can_start` is false if the mode needs a sandbox that is missing."""
    configured = [report for report in reports if not report.configure]
    lines = ["Language servers:" if configured else "Language servers: none configured"]
    for report in configured:
        extensions = " ".join(report.extensions)
        lines.append(
            f"  {report.name}: {report.command} ({report.path or 'not found'}), for {extensions}"
        )
    if configured and not can_start:
        lines.append("  They do not start, as there is no sandbox.")
    for report in reports:
        if report.configure:
            lines += [f"  Found {report.path}. To check edits with it:", f"    {report.configure}"]
    return lines


def _report(name: str, server: LanguageServerSettings, config: Config) -> ServerReport:
    program = os.path.expanduser(server.command)
    path = shutil.which(os.path.join(config.workspace, program) if os.sep in program else program)
    return ServerReport(name, shlex.join([server.command, *server.args]), server.extensions, path)
