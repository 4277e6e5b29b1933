"""The `soba-worker` command."""

import argparse
import asyncio
import os
import signal
import sys
import threading
import time
from typing import Any

from soba.cli.arguments import CommandParser
from soba.cli.hub import amount, count
from soba.cli.main import run_entry_point
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.home import HomePaths, find_home
from soba.config.loader import load
from soba.config.providers import all_providers
from soba.config.runtime_registry import RUNTIMES
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError
from soba.core.text import escape_control_characters
from soba.system import tracing
from soba.system.files import resolve_path
from soba.worker import grants
from soba.worker.grants import Grant, SpendingLedger

_ACCESS_DESCRIPTIONS = {
    "none": "It gets no files and no shell.",
    "read": "It may read {folder}, with a sandboxed shell.",
    "write": "It may read and write {folder}, with a sandboxed shell.",
}


def main() -> int:
    """Run `soba-worker` with the process's arguments, and return its exit status."""
    return run_entry_point(_main, sys.argv[1:])


def _parser() -> CommandParser:
    parser = CommandParser(
        prog="soba-worker", description="With no command, serve the apps that are paired."
    )
    parser.add_argument("--status", action="store_true", help="say what this machine offers")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--max-runs", type=count, default=4, metavar="N", help="at once; by default 4"
    )
    parser.add_argument("--until-input-ends", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    pair = commands.add_parser("pair", help="let an app use this machine").add_argument
    pair("hub", metavar="HUB_URL")
    pair("code", metavar="CODE", help="from the app")
    pair("--dir", help="the app's folder; by default a new one in ~/soba-apps")
    pair(
        "--access",
        choices=tuple(_ACCESS_DESCRIPTIONS),
        help="to that folder; by default as before, or write",
    )
    pair(
        "--runtime",
        action="append",
        default=[],
        metavar="ID",
        help="only these; by default all local ones",
    )
    pair(
        "--monthly-budget",
        type=amount,
        default=0,
        metavar="USD",
        help="for runtimes that use your keys",
    )
    pair("--name", help="what the app calls this machine; by default its host name")
    listing = commands.add_parser("grants", help="list what each app may do")
    listing.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
    )
    unpair = commands.add_parser("unpair", help="end a grant")
    unpair.add_argument(
        "grant", nargs="?", metavar="ID", help="or an app's name; needed if there are several"
    )
    service = commands.add_parser("install-service", help="have the system start the worker")
    service.add_argument(
        "--system",
        choices=("systemd", "launchd"),
        default="launchd" if sys.platform == "darwin" else "systemd",
    )
    return parser


def _main(arguments: list[str]) -> int:
    parsed, home = _parser().parse_args(arguments), find_home()
    if parsed.status:
        from soba.cli.worker_status import show_status

        show_status(parsed.json)
    elif parsed.command == "pair":
        _pair(home, parsed)
    elif parsed.command == "grants":
        _list_grants(home, parsed.json)
    elif parsed.command == "unpair":
        _unpair(home, parsed.grant)
    elif parsed.command == "install-service":
        from soba.worker.service_file import install_service

        path, start = install_service(parsed.system)
        print(f"Wrote {path}\nStart it with: {start}")
        print("A service does not see your shell's keys. Save those that it needs with: soba login")
    else:
        _serve(home, parsed)
    return 0


def _pair(home: HomePaths, parsed: argparse.Namespace) -> None:
    from soba.worker.connection import validate_hub_url
    from soba.worker.pairing import pair

    known = [*RUNTIMES, *all_providers(load("~").settings.registry), "custom"]
    for name in parsed.runtime:
        if name not in known:
            raise ConfigError(f"There is no runtime `{name}`.{did_you_mean(name, known)}")
    if parsed.monthly_budget and not parsed.runtime:
        raise ConfigError("Name the runtimes that may spend the budget, with --runtime.")
    folder = resolve_path(parsed.dir) if parsed.dir else None
    if folder and resolve_path("~").is_relative_to(folder):
        raise ConfigError("An app cannot be given your whole home folder. Name one inside it.")
    if folder and folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder.")
    for own in (home.state.resolve(), home.config.resolve()):
        if folder and (folder.is_relative_to(own) or own.is_relative_to(folder)):
            raise ConfigError(f"An app cannot be given Soba's own folder, {own}, or part of it.")
    if folder == resolve_path("~/soba-apps"):
        raise ConfigError(f"{folder} holds every app's folder. Name one inside it.")
    for name in RUNTIMES.keys() & set(parsed.runtime):
        warning = RUNTIMES[name].grant_warning
        print(f"{warning} Its vendor's terms restrict use by third parties.")
        if sys.stdin.isatty() and input("Grant it? [y/N] ").strip().lower() not in ("y", "yes"):
            raise ConfigError("Nothing was paired.")
    wanted = Grant(
        id="",
        hub=validate_hub_url(parsed.hub),
        app="",
        token="",
        folder=str(folder or ""),
        runtimes=tuple(dict.fromkeys(parsed.runtime)),
        monthly_budget=parsed.monthly_budget,
    )
    grant, replaced = pair(home, wanted, parsed.code, parsed.name, parsed.access)
    budget = f", and up to ${grant.monthly_budget:g} a month" if grant.monthly_budget else ""
    print(
        escape_control_characters(
            f"Paired with {grant.app}, for {'all of its users' if grant.shared else 'you'}."
        )
    )
    if replaced:
        print("This replaces its earlier grant, whose sessions cannot be resumed.")
    print(_ACCESS_DESCRIPTIONS[grant.access].format(folder=grant.folder))
    if grant.shared and grant.access == "write":
        print("Each user gets a folder of their own in there.")
    print(f"It may use {', '.join(grant.runtimes) or 'your local models'}{budget}.")
    if grant.runtimes and not grant.monthly_budget:
        print("With no --monthly-budget, any of those that uses your API keys is withheld.")
    print("To serve it, keep this running: soba-worker")


def _list_grants(home: HomePaths, as_json: bool) -> None:
    fields = ("id", "app", "hub", "folder", "access", "runtimes", "monthly_budget", "shared")
    found: list[dict[str, Any]] = [
        {name: getattr(grant, name) for name in fields}
        | {"spent": SpendingLedger(home, grant).spent}
        for grant in grants.load_grants(home)
    ]
    if as_json:
        print_json(found, indent=2)
        return
    rows = [
        (
            *(one[name] for name in fields[:5]),
            ", ".join(one["runtimes"]) or "local",
            f"${one['spent']:.2f} of ${one['monthly_budget']:g}",
        )
        for one in found
    ]
    print_table(("ID", "APP", "HUB", "FOLDER", "ACCESS", "RUNTIMES", "THIS MONTH"), rows)


def _unpair(home: HomePaths, wanted: str | None) -> None:
    from soba.worker.pairing import unpair

    found = [grant for grant in grants.load_grants(home) if wanted in (None, grant.id, grant.app)]
    if not found:
        which = f"`{wanted}`" if wanted else "to end"
        raise ConfigError(f"There is no grant {which}. See: soba-worker grants")
    if len(found) > 1:
        raise ConfigError("Name one grant by its id. See: soba-worker grants")
    hub_notified = unpair(home, found[0])
    print(
        escape_control_characters(
            f"Unpaired from {found[0].app}. Its folder is kept: {found[0].folder}"
        )
    )
    if (state := grants.worker_folder(home) / found[0].id).exists():
        print(f"So are its sessions: {state}")
    if not hub_notified:
        print("The hub could not be told, so it will show this machine as offline.")


def _serve(home: HomePaths, parsed: argparse.Namespace) -> None:
    from soba.worker.daemon import serve

    def log(text: str) -> None:
        print(
            time.strftime("%H:%M:%S"), escape_control_characters(text), file=sys.stderr, flush=True
        )

    def stop_when_input_ends() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if parsed.until_input_ends:
        threading.Thread(target=stop_when_input_ends, daemon=True).start()
    if not grants.load_grants(home):
        log("No app is paired yet. Run: soba-worker pair HUB_URL CODE")
    if not tracing.start_exporting("soba-worker"):
        log(tracing.MISSING_EXTRA)
    asyncio.run(serve(home, parsed.max_runs, log))


if __name__ == "__main__":
    sys.exit(main())
