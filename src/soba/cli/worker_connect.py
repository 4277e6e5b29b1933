"""The `soba-worker connect` command: choose what to share, pair, and start the worker."""

import argparse
import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator

from soba.cli import worker_terms as terms
from soba.cli.output import PlainOutput
from soba.cli.style import AnsiStyle
from soba.cli.worker_grants import save_change
from soba.cli.worker_questions import SharingChoices, ask_what_to_share, confirm_new_terms
from soba.cli.worker_terms import say, warn
from soba.config.home import HomePaths
from soba.config.loader import Config
from soba.core.errors import ConfigError, SobaError
from soba.models import embedded
from soba.worker import grants, pairing, worker_process
from soba.worker.connection import is_revoked, validate_hub_url
from soba.worker.grant_advice import set_command
from soba.worker.grant_policy import has_more_access, load_owner_config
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
    if parsed.monthly_budget and not (parsed.runtime or sys.stdin.isatty()):
        raise ConfigError(terms.BUDGET_NEEDS_RUNTIMES)
    pairing.check_hub(hub)

    # Only spending the code tells whether it is for an app that is paired already, which needs no
    # questions. It is always spent before a download, which it might not outlast.
    choices = None
    if all(grant.hub != hub for grant in grants.load_grants(home)):
        with _before_pairing(None):
            choices = _choose(config, wanted, parsed)
    new = pairing.redeem_code(home, choices.grant if choices else wanted, parsed.code, parsed.name)
    if earlier := pairing.earlier_grant(home, new):
        with _before_pairing(new):
            kept = _terms_to_keep(earlier, parsed, folder)
        choices, grant = SharingChoices(kept), _pair_again(home, earlier, kept, new, parsed)
    else:
        with _before_pairing(new):
            choices = choices or _choose(config, new, parsed)
        grant = pairing.save_pairing(home, pairing.with_terms(new, choices.grant), None)
        terms.describe_pairing(grant, None)

    has_failed = choices.downloads_model and not _download_model(config)
    terms.warn_of_withheld(home, grant)
    is_connected = _start_worker(home, grant, parsed.max_runs)
    return 0 if is_connected and not has_failed else 1


@contextlib.contextmanager
def _before_pairing(redeemed: Grant | None) -> Iterator[None]:
    """If the owner quits in the block, say what became of the code, and leave the hub as it was."""
    try:
        yield
    except (ConfigError, KeyboardInterrupt) as error:
        if redeemed:
            pairing.notify_unpaired(redeemed)
        code = "To try again, get a new code." if redeemed else "The code can still be used."
        if isinstance(error, ConfigError):
            raise ConfigError(f"{error} {code}") from None
        print(terms.NOTHING_PAIRED, code, file=sys.stderr)
        raise


def _choose(config: Config, wanted: Grant, parsed: argparse.Namespace) -> SharingChoices:
    """The terms for a new app: its owner's answers, or with no terminal the flags alone."""
    if not sys.stdin.isatty():
        terms.confirm_agents(parsed.runtime, terms.NOTHING_PAIRED)
        return SharingChoices(wanted)
    choices = ask_what_to_share(config, wanted, parsed)
    print()
    return choices


def _terms_to_keep(earlier: Grant, parsed: argparse.Namespace, folder: str) -> Grant:
    """An app's earlier terms, with the flags applied.

    The hub says which grant a code is for, and the owner may have meant the flags for a new one.
    """
    kept = terms.with_flags(earlier, parsed, folder)
    if not folder:
        kept = pairing.with_users_apart(earlier, kept)
    if not kept.runtimes and parsed.monthly_budget:
        raise ConfigError(terms.BUDGET_NEEDS_RUNTIMES)
    if sys.stdin.isatty():
        if kept != earlier:
            confirm_new_terms(earlier, kept)
    elif kept.folder == earlier.folder and not folder and has_more_access(kept, earlier):
        fix = set_command(earlier, "--access", kept.access)
        raise ConfigError(
            terms.one_line(
                f"The code is for {earlier.app}, whose folder is {earlier.folder}. To give it more "
                f"access there, name that folder with --dir, or run `{fix}`. Nothing was changed."
            )
        )
    added = [name for name in kept.runtimes if name not in earlier.runtimes]
    terms.confirm_agents(added, "Nothing was changed.")
    return kept


def _pair_again(
    home: HomePaths, earlier: Grant, kept: Grant, new: Grant, parsed: argparse.Namespace
) -> Grant:
    """Save an app's `kept` terms, in its earlier grant unless the hub has revoked that."""
    if asyncio.run(is_revoked(earlier)):
        grant = pairing.save_pairing(home, pairing.with_terms(new, kept), earlier)
        print("The hub had revoked this machine, so it is paired anew.")
        terms.describe_pairing(grant, earlier)
        return grant
    pairing.notify_unpaired(new)
    say(f"This machine is paired with {earlier.app} already.")
    if parsed.name:
        print("It keeps its name, which only `soba-worker pair` can change.")
    grant = save_change(home, earlier, kept, names_folder=bool(parsed.dir))
    say(f"To change it, see: {set_command(grant, '--help')}")
    return grant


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
