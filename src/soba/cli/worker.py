"""The `soba-worker` command."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
from typing import get_args

from soba.cli.arguments import CommandParser
from soba.cli.hub import amount, count
from soba.cli.main import run_entry_point
from soba.config.home import HomePaths, find_home
from soba.core.offers import Access
from soba.core.text import escape_control_characters
from soba.system import tracing
from soba.worker import grants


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
    _add_pairing_arguments(
        commands.add_parser("connect", help="choose what to share, pair, and start the worker")
    )
    _add_pairing_arguments(commands.add_parser("pair", help="only let an app use this machine"))
    listing = commands.add_parser("grants", help="list or change what each app may do")
    listing.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
    )
    changes = listing.add_subparsers(dest="change", metavar="COMMAND")
    _add_change_arguments(changes.add_parser("set", help="change a grant, and keep its sessions"))
    commands.add_parser("stop", help="stop the worker, which ends its runs")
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


def _add_pairing_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("hub", metavar="HUB_URL")
    add("code", metavar="CODE", help="from the app")
    add("--dir", help="the app's folder; by default a new one in ~/soba-apps")
    add("--access", choices=get_args(Access), help="to that folder; by default as before, or write")
    _add_runtime_arguments(parser, "only these; by default all local ones")
    add("--name", help="what the app calls this machine; by default its host name")


def _add_change_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("grant", nargs="?", metavar="ID", help="or an app's name; needed if there are several")
    add("--dir", help="the app's folder")
    add("--access", choices=get_args(Access), help="to that folder")
    _add_runtime_arguments(parser, "only these, in place of those that it has")
    add("--all-local", action="store_true", help="every local runtime, besides any --runtime")
    add("--add", action="store_true", help="keep the runtimes that it has as well")


def _add_runtime_arguments(parser: argparse.ArgumentParser, runtime_help: str) -> None:
    add = parser.add_argument
    add("--runtime", action="append", default=[], metavar="ID", help=runtime_help)
    add("--monthly-budget", type=amount, metavar="USD", help="for runtimes that use your keys")


def _main(arguments: list[str]) -> int:
    parsed, home = _parser().parse_args(arguments), find_home()
    if parsed.status:
        from soba.cli.worker_status import show_status

        show_status(parsed.json)
    elif parsed.command == "connect":
        from soba.cli.worker_connect import connect

        return connect(home, parsed)
    elif parsed.command in ("pair", "grants", "unpair"):
        from soba.cli.worker_grants import run_grant_command

        run_grant_command(home, parsed)
    elif parsed.command == "stop":
        from soba.worker.worker_process import stop_worker

        print("The worker has stopped." if stop_worker(home) else "No worker is running.")
    elif parsed.command == "install-service":
        _install_service(home, parsed.system)
    else:
        _serve(home, parsed)
    return 0


def _install_service(home: HomePaths, system: str) -> None:
    from soba.worker.service_file import install_service
    from soba.worker.worker_process import running_worker

    path, start = install_service(system)
    print(f"Wrote {path}")
    if running_worker(home):
        print("First stop the worker that is running: soba-worker stop")
    print(f"Start it with: {start}")
    print("A service does not see your shell's keys. Save those that it needs with: soba login")


def _serve(home: HomePaths, parsed: argparse.Namespace) -> None:
    from soba.worker.daemon import serve
    from soba.worker.worker_process import rotate_log

    time_format = "%H:%M:%S" if sys.stderr.isatty() else "%Y-%m-%d %H:%M:%S"

    def log(text: str) -> None:
        rotate_log(home)
        with contextlib.suppress(OSError):  # a worker can serve on a full disk
            line = f"{time.strftime(time_format)} {escape_control_characters(text)}"
            print(line, file=sys.stderr, flush=True)

    def stop_when_input_ends() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if parsed.until_input_ends:
        threading.Thread(target=stop_when_input_ends, daemon=True).start()
    if not grants.load_grants(home):
        log("No app is paired yet. Run: soba-worker connect HUB_URL CODE")
    if not tracing.start_exporting("soba-worker"):
        log(tracing.MISSING_EXTRA)
    asyncio.run(serve(home, parsed.max_runs, log))


if __name__ == "__main__":
    sys.exit(main())
