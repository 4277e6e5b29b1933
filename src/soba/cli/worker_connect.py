"""The `soba-worker connect` command: choose what to share, pair, and start the worker."""

import argparse
import asyncio
import sys
import time

from msgspec.structs import replace

from soba.cli import worker_terms as terms
from soba.cli.output import PlainOutput
from soba.cli.style import AnsiStyle
from soba.cli.worker_grants import check_users_stay_apart, save_change
from soba.cli.worker_questions import (
    NOTHING_PAIRED,
    SharingChoices,
    ask_if_paired_already,
    ask_what_to_share,
)
from soba.cli.worker_terms import say, warn
from soba.config.home import HomePaths
from soba.config.loader import Config
from soba.core.errors import ConfigError, SobaError
from soba.models import embedded
from soba.worker import grants, pairing, worker_process
from soba.worker.connection import is_revoked, validate_hub_url
from soba.worker.grant_advice import set_command
from soba.worker.grant_policy import load_owner_config
from soba.worker.grants import Grant

_CONNECT_SECONDS = 60
_RETRY_SECONDS = 17
"""How long a connection may fail before that is reported: over a worker's longest pause."""
_RESUME_DOWNLOAD = 'To go on with the download: soba --provider embedded "hello"'


def connect(home: HomePaths, parsed: argparse.Namespace) -> int:
    """Run the command, and return its exit status, which is 0 once the worker has connected."""
    config, hub = load_owner_config(), validate_hub_url(parsed.hub)
    terms.check_runtimes(parsed.runtime)
    folder = terms.checked_folder(home, parsed.dir)
    wanted = terms.with_flags(Grant(id="", hub=hub, app="", token="", folder=""), parsed, folder)
    paired = [grant for grant in grants.load_grants(home) if grant.hub == hub]
    is_asking = sys.stdin.isatty()
    if parsed.monthly_budget and not (parsed.runtime or is_asking):
        raise ConfigError(terms.BUDGET_NEEDS_RUNTIMES)
    pairing.check_hub(hub)

    try:
        expected = ask_if_paired_already(paired) if is_asking else None
        if is_asking and not expected:
            choices = ask_what_to_share(config, wanted, parsed)
            print()
        else:
            terms.confirm_agents(parsed.runtime, NOTHING_PAIRED)
            choices = SharingChoices(wanted)
    except KeyboardInterrupt:
        print(NOTHING_PAIRED, file=sys.stderr)
        raise

    # The code is spent before any download, which it might not outlast.
    new = pairing.redeem_code(home, choices.grant, parsed.code, parsed.name)
    if earlier := pairing.earlier_grant(home, new):
        grant = _pair_again(home, earlier, new, parsed, folder)
        if is_asking and not expected:
            say(f"Your answers were not applied. To change it, see: {set_command(grant, '--help')}")
    else:
        if expected:  # so the owner was not asked about this app's files
            new = replace(new, access=parsed.access or "none")
        grant = pairing.save_pairing(home, new, None)
        terms.describe_pairing(grant, replaced=False)
        if expected:
            say(f"The code was not for that grant. To share more: {set_command(grant, '--help')}")

    has_failed = choices.downloads_model and not _download_model(config)
    terms.warn_of_withheld(home, grant)
    is_connected = _start_worker(home, grant, parsed.max_runs)
    return 0 if is_connected and not has_failed else 1


def _pair_again(
    home: HomePaths, earlier: Grant, new: Grant, parsed: argparse.Namespace, folder: str
) -> Grant:
    """Keep an app's terms, apart from the flags, and its grant too unless that is revoked."""
    kept = terms.with_flags(earlier, parsed, folder)
    try:
        check_users_stay_apart(earlier, kept, names_folder=bool(folder))
    except ConfigError as error:
        warn(f"Its access is unchanged. {error}")
        kept = replace(kept, access=earlier.access)
    if asyncio.run(is_revoked(earlier)):
        renewed = replace(kept, id=new.id, token=new.token, app=new.app)
        grant = pairing.save_pairing(home, renewed, earlier)
        print("The hub had revoked this machine, so it is paired anew with the terms that it had.")
        terms.describe_pairing(grant, replaced=True)
        return grant
    pairing.notify_unpaired(new)
    say(f"This machine is paired with {earlier.app} already.")
    if parsed.name:
        print("It keeps its name, which only `soba-worker pair` can change.")
    return save_change(home, earlier, kept, names_folder=bool(folder))


def _download_model(config: Config) -> bool:
    """Download the embedded model with progress, and return whether it then loads."""
    output = PlainOutput(AnsiStyle(sys.stderr), resumable=False, has_check=False)

    async def download() -> None:
        async with embedded.serve(
            embedded.DEFAULT_MODEL,
            config.home.models,
            context_window=config.settings.window_override,
            emit=output.show,
        ):
            print(f"{embedded.DEFAULT_MODEL} is ready.")

    try:
        asyncio.run(download())
    except KeyboardInterrupt:
        print(f"\nThe machine is paired. {_RESUME_DOWNLOAD}\nTo serve the app, run: soba-worker")
        raise
    except SobaError as error:
        print()
        warn(f"The machine is paired, but the model is not ready. {error}")
        print(_RESUME_DOWNLOAD)
        return False
    return True


def _start_worker(home: HomePaths, grant: Grant, max_runs: int) -> bool:
    """Have a worker serve the grant, and return whether it is known to have connected."""
    log, child = worker_process.log_file(home), None
    if worker_process.running_worker(home):
        print("A worker is running already, and picks this grant up.", flush=True)
    else:
        child = worker_process.start_in_background(home, max_runs)
        say(f"Started the worker in the background. Its log is {log}")

    problem, deadline = "It has not answered yet.", time.monotonic() + _CONNECT_SECONDS
    while time.monotonic() < deadline:
        worker = worker_process.running_worker(home)
        if not worker and (not child or child.poll() is not None):
            lines = log.read_text(errors="replace").splitlines() if child else []
            warn(f"The worker has stopped. {''.join(lines[-1:])}")
            print("The machine is paired. To serve the app, run: soba-worker")
            return False
        if worker and not worker.pid and not child:
            problem = "It is of an older Soba, which does not say. Restart it."
            break
        if worker and (connection := worker.connections.get(grant.id)):
            problem = connection.problem
            if connection.state != "retrying":
                break
            problem += " It goes on trying."
            deadline = min(deadline, time.monotonic() + _RETRY_SECONDS)
        time.sleep(0.05)

    if problem:
        warn(f"The worker is not known to have connected. {problem}")
    else:
        say(f"Connected to {grant.app}. You can close this terminal.")
    print("To see what it serves:     soba-worker --status")
    print("To stop it:                soba-worker stop")
    print("To have it start at login: soba-worker install-service")
    return not problem
