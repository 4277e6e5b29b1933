"""A grant's terms at the command line: checking those that are asked for, and describing them."""

import argparse
import asyncio
import os
import sys
from collections.abc import Iterable

from msgspec.structs import replace

from soba.config.home import HomePaths
from soba.config.loader import load
from soba.config.providers import all_providers
from soba.config.runtime_registry import runtime_entries
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError
from soba.core.text import escape_control_characters
from soba.system.files import resolve_path
from soba.worker.grants import Grant, SpendingLedger

_ACCESS_DESCRIPTIONS = {
    "none": "It gets no files and no shell.",
    "read": "It may read {folder}, with a sandboxed shell.",
    "write": "It may read and write {folder}, with a sandboxed shell.",
}
_DETECTION_SECONDS = 20
NOTHING_PAIRED = "Nothing was paired."
BUDGET_NEEDS_RUNTIMES = "Name the runtimes that may spend the budget, with --runtime."


def one_line(text: str) -> str:
    """Spell out the control characters and line breaks in a name from a hub or a provider."""
    return escape_control_characters(text).replace("\n", "\\n")


def say(text: str) -> None:
    """Print one line, which may hold such names."""
    print(one_line(text), flush=True)


def ask(question: str) -> str:
    """Read the answer to a question. Raises ConfigError if the input has ended."""
    try:
        return input(f"{one_line(question)} ").strip()
    except (EOFError, KeyboardInterrupt) as error:
        print()
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ConfigError("There was no answer, so nothing was changed.") from None


def ask_yes_or_no(question: str, *, default: bool) -> bool:
    """Ask until the answer is yes, no, or Enter for `default`."""
    answers = {"": default, "y": True, "yes": True, "n": False, "no": False}
    while (answer := ask(f"{question} [{'Y/n' if default else 'y/N'}]").lower()) not in answers:
        print("Answer y or n.")
    return answers[answer]


def check_runtimes(names: Iterable[str]) -> None:
    """Raise ConfigError unless each name is a runtime's."""
    settings = load("~").settings
    known = [*runtime_entries(settings), *all_providers(settings.registry), "custom"]
    for name in names:
        if name not in known:
            raise ConfigError(f"There is no runtime `{name}`.{did_you_mean(name, known)}")


def checked_folder(home: HomePaths, given: str | None) -> str:
    """Return the real path of a folder that an app may get, or "" for none. Raises ConfigError."""
    if not given:
        return ""
    folder = resolve_path(given)
    if resolve_path("~").is_relative_to(folder):
        raise ConfigError("An app cannot be given your whole home folder. Name one inside it.")
    existing = next(one for one in (folder, *folder.parents) if os.path.exists(one))
    if not existing.is_dir():
        raise ConfigError(f"{existing} is not a folder.")
    for own in (home.state.resolve(), home.config.resolve()):
        if folder.is_relative_to(own) or own.is_relative_to(folder):
            raise ConfigError(f"An app cannot be given Soba's own folder, {own}, or part of it.")
    if folder == resolve_path("~/soba-apps"):
        raise ConfigError(f"{folder} holds every app's folder. Name one inside it.")
    if existing != folder and not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"Cannot create {folder}: you may not write in {existing}.")
    return str(folder)


def agent_warning(name: str) -> str:
    """What the owner must know before granting an agent."""
    entry = runtime_entries(load("~").settings)[name]
    return f"{entry.grant_warning} Its vendor's terms restrict use by third parties."


def confirm_agents(names: Iterable[str], refusal: str) -> None:
    """Warn of each agent among `names`. At a terminal, raise ConfigError unless it is confirmed."""
    agents = runtime_entries(load("~").settings)
    for name in dict.fromkeys(name for name in names if name in agents):
        print(agent_warning(name))
        if sys.stdin.isatty() and not ask_yes_or_no("Grant it?", default=False):
            raise ConfigError(refusal)


def with_flags(grant: Grant, parsed: argparse.Namespace, folder: str) -> Grant:
    """Return the grant with the terms that the flags give. `folder` is the checked `--dir`."""
    if parsed.runtime:
        grant = replace(grant, runtimes=tuple(dict.fromkeys(parsed.runtime)), plus_local=False)
    if parsed.monthly_budget is not None:
        grant = replace(grant, monthly_budget=parsed.monthly_budget)
    return replace(grant, folder=folder or grant.folder, access=parsed.access or grant.access)


def runtime_names(grant: Grant, local: str = "your local models") -> str:
    """List a grant's runtimes in a line, with `local` standing for every local one."""
    return ", ".join([local, *grant.runtimes] if grant.all_local else grant.runtimes)


def describe_pairing(grant: Grant, earlier: Grant | None) -> None:
    """Say with whom the machine is now paired, and on what terms."""
    say(f"Paired with {grant.app}, for {'all of its users' if grant.shared else 'you'}.")
    if earlier:
        print("This replaces its earlier grant, whose sessions cannot be resumed.")
    describe_terms(grant)
    if earlier:
        describe_folder_change(earlier, grant)


def describe_folder_change(before: Grant, after: Grant) -> None:
    """Say where an app's files are left, if its folder has changed."""
    if after.folder != before.folder:
        say(f"Nothing was moved from its earlier folder, {before.folder}.")


def describe_terms(grant: Grant) -> None:
    """Say what a grant lets its app do."""
    say(_ACCESS_DESCRIPTIONS[grant.access].format(folder=grant.folder))
    if grant.shared and grant.access == "write":
        print("Each user gets a folder of their own in there.")
    can_spend = grant.monthly_budget and grant.runtimes
    budget = f", and up to ${grant.monthly_budget:g} a month" if can_spend else ""
    say(f"It may use {runtime_names(grant)}{budget}.")
    if grant.runtimes and not grant.monthly_budget:
        print("With no --monthly-budget, any of those that uses your API keys is withheld.")


def warn_of_withheld(home: HomePaths, grant: Grant) -> None:
    """Say which of the runtimes that a grant names cannot serve, and warn if nothing can."""
    from soba.worker import grant_policy

    try:
        detecting = grant_policy.detect_offers(grant, has_shell=True)
        found = asyncio.run(asyncio.wait_for(detecting, _DETECTION_SECONDS))
        report = grant_policy.filter_by_cost(found, grant, SpendingLedger(home, grant).remaining)
    except (TimeoutError, ConfigError) as error:
        warn(f"Cannot tell what it would be offered. {str(error) or 'A runtime does not answer.'}")
        return
    for one in report.withheld:
        if one.id in grant.runtimes:
            warn(f"{one.id} is withheld. {one.reason}{f' Fix: {one.fix}' if one.fix else ''}")
    if not report.offers:
        warn(f"There is nothing to serve {grant.app} with yet. See: soba-worker --status")


def warn(text: str) -> None:
    """Print a warning of one line, after what has been said so far."""
    sys.stdout.flush()
    print(f"Warning: {one_line(text)}", file=sys.stderr)
