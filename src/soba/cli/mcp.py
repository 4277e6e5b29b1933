"""`soba mcp`: the MCP servers in the user's configuration."""

import argparse
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from soba.cli.arguments import CommandParser
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.credentials import known_secrets
from soba.config.endpoint import redact_url
from soba.config.home import HomePaths, find_home
from soba.config.loader import Config, load
from soba.config.masking import mask_text
from soba.config.mcp_settings import McpServerSettings
from soba.config.user_file import editing_settings, workspace_entries
from soba.config.validation import convert_or_raise, did_you_mean, validate_settings
from soba.core.errors import ConfigError
from soba.core.text import escape_control_characters
from soba.tools.mcp.oauth_tokens import OAuthTokenStore
from soba.tools.mcp.server_config import McpServerAddress, resolve_address

_ADD_FORMS = "soba mcp add NAME -- COMMAND [ARGUMENT…], or soba mcp add NAME --url URL"


def main(arguments: list[str]) -> int:
    """Run `soba mcp` with its arguments, and return the exit code."""
    # What follows `--` is another program's, and argparse would drop a second `--` from it.
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    parser, command = _parser(), arguments[cut + 1 :]
    parsed = parser.parse_args(arguments[:cut] or ["list"])
    if command and parsed.action != "add":
        parser.error("only `add` takes a command")
    match parsed.action:
        case "add":
            _add(find_home(), parsed.name, _entry_from_flags(parsed, command))
        case "remove":
            _remove(find_home(), parsed.name)
        case "login":
            _log_in(load(".", parsed.config), parsed.name)
        case "logout":
            config = load(".", parsed.config)
            had = OAuthTokenStore(config.home).forget(_remote_address(config, parsed.name).url)
            print(
                f"Signed out of {escape_control_characters(parsed.name)}."
                if had
                else "No sign-in was saved."
            )
        case _:
            _list(load(".", getattr(parsed, "config", None)), getattr(parsed, "json", False))
    return 0


def _parser() -> CommandParser:
    parser = CommandParser(
        prog="soba mcp", description="The MCP servers that give the model more tools."
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    for name, summary in {
        "list": "every server, without starting any",
        "add": "define a server",
        "remove": "delete a server, and its saved sign-in",
        "login": "sign in to a remote server with a browser",
        "logout": "forget a saved sign-in",
    }.items():
        epilog = _ADD_FORMS if name == "add" else None
        add = actions.add_parser(
            name, help=summary, description=summary.capitalize() + ".", epilog=epilog
        ).add_argument
        if name == "list":
            add("--json", action="store_true", help="print JSON")
        else:
            add("name", metavar="NAME")
        if name == "add":
            add("--url", help="the address of a remote server")
            add("--header", action="append", default=[], metavar="'NAME: VALUE'", help="for --url")
            add("--env", action="append", default=[], metavar="NAME=VALUE", help="for a command")
            add("--cwd", metavar="DIR", help="the folder that the command starts in")
        elif name != "remove":
            add("--config", metavar="FILE", help="a file over your own")
    return parser


def _entry_from_flags(parsed: argparse.Namespace, command: list[str]) -> dict[str, Any]:
    if bool(command) == bool(parsed.url):
        raise ConfigError(f"Give a command or a URL: {_ADD_FORMS}")
    if parsed.header if command else parsed.env or parsed.cwd:
        raise ConfigError("--header goes with --url, and --env and --cwd go with a command.")
    # Saved as typed, `./server` would mean another program in every workspace.
    if command and not parsed.cwd:
        command = [os.path.abspath(w) if w.startswith(("./", "../")) else w for w in command]
        if "/" in command[0] and not command[0].startswith(("~", "$")):
            command[0] = os.path.abspath(command[0])
    folder = parsed.cwd
    entry = {
        "command": command[0] if command else None,
        "args": command[1:],
        "env": _parse_pairs(parsed.env, "=", "--env takes NAME=VALUE."),
        "cwd": os.path.abspath(folder) if folder and folder[0] not in "~$" else folder,
        "url": parsed.url,
        "headers": _parse_pairs(parsed.header, ":", "--header takes 'NAME: VALUE'."),
    }
    return {key: value for key, value in entry.items() if value}


def _parse_pairs(written: list[str], separator: str, form: str) -> dict[str, str]:
    parts = [text.partition(separator) for text in written]
    if not all(name.strip() and found for name, found, _ in parts):
        raise ConfigError(form)
    return {name.strip(): value.strip() for name, _, value in parts}


def _add(home: HomePaths, name: str, entry: dict[str, Any]) -> None:
    if not name.strip():
        raise ConfigError("A server needs a name.")
    validate_settings({"mcpServers": {name: entry}}, "soba mcp add")
    with editing_settings(home) as content:
        servers = _servers_section(content, home)
        if name in servers:
            raise ConfigError(f"{name} is taken. First run: soba mcp remove {shlex.quote(name)}")
        servers[name] = entry
    print(f"Added {escape_control_characters(name)}.")


def _remove(home: HomePaths, name: str) -> None:
    with editing_settings(home) as content:
        # The one in effect here goes first, as it is the one that `soba mcp list` shows.
        for holder in (*reversed(workspace_entries(content, Path.cwd())), content):
            if "mcpServers" in holder and name in _servers_section(holder, home):
                break
        servers = _servers_section(holder, home)
        if name not in servers:
            raise ConfigError(
                f"{home.config_file} has no server {name}.{did_you_mean(name, servers)}"
            )
        entry = servers.pop(name)
    with suppress(ConfigError):  # an invalid entry must still be removable
        known = validate_settings({"mcpServers": {name: entry}}, name)[0]["mcpServers"][name]
        OAuthTokenStore(home).forget(
            resolve_address(convert_or_raise(known, McpServerSettings, name), load()).url
        )
    print(f"Removed {escape_control_characters(name)}.")


def _servers_section(content: dict[str, Any], home: HomePaths) -> dict[str, Any]:
    if not isinstance(servers := content.setdefault("mcpServers", {}), dict):
        raise ConfigError(f"{home.config_file}: `mcpServers` must be an object, in braces.")
    return servers


def _remote_address(config: Config, name: str) -> McpServerAddress:
    servers = config.settings.mcp_servers
    if name not in servers:
        raise ConfigError(f"There is no MCP server {name}.{did_you_mean(name, servers)}")
    if not servers[name].url:
        raise ConfigError(f"{name} is a command, which has no sign-in. Give it a key in `env`.")
    return resolve_address(servers[name], config)


def _log_in(config: Config, name: str) -> None:
    address = _remote_address(config, name)
    if address.has_credentials:
        raise ConfigError(f"{name} has credentials in its entry. Remove them to sign in instead.")
    from soba.tools.mcp.http_transport import log_in

    log_in(address.url, config.home)
    print(f"Signed in to {escape_control_characters(name)}.")


def _list(config: Config, as_json: bool) -> None:
    secrets = known_secrets(config)
    for warning in config.warnings:
        print(f"Warning: {escape_control_characters(secrets.scrub(warning))}", file=sys.stderr)
    rows = [
        (name, mask_text(_command_or_url(entry), secrets), entry)
        for name, entry in config.settings.mcp_servers.items()
    ]
    if as_json:
        listed = [
            {"name": name, "target": target, "disabled": entry.disabled} | _restrictions(entry)
            for name, target, entry in rows
        ]
        print_json(listed, indent=2)
    elif rows:
        cells = [(_label(name, entry), target) for name, target, entry in rows]
        print_table(("NAME", "COMMAND OR URL"), cells)
    else:
        print(f"No MCP server is set up. Add one with: {_ADD_FORMS}")


def _restrictions(entry: McpServerSettings) -> dict[str, Any]:
    restrictions = {
        "sandbox": (entry.sandbox and entry.command is not None) or None,
        "includeTools": entry.include_tools,
        "excludeTools": entry.exclude_tools or None,
    }
    return {key: value for key, value in restrictions.items() if value is not None}


def _label(name: str, entry: McpServerSettings) -> str:
    notes = ["sandboxed"] if entry.sandbox and entry.command else []
    if entry.include_tools is not None:
        notes.append(
            f"only {', '.join(entry.include_tools)}" if entry.include_tools else "no tools"
        )
    if entry.exclude_tools:
        notes.append(f"without {', '.join(entry.exclude_tools)}")
    if entry.disabled:
        notes = ["disabled"]
    return f"{name} ({'; '.join(notes)})" if notes else name


def _command_or_url(entry: McpServerSettings) -> str:
    return redact_url(entry.url) if entry.url else shlex.join([entry.command or "", *entry.args])
