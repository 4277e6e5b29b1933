"""The questions with which `soba-worker connect` learns what to share. A flag answers its own."""

import argparse
import asyncio
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from soba.cli import worker_terms as terms
from soba.cli.hub import amount
from soba.cli.worker_terms import NOTHING_PAIRED, ask, ask_yes_or_no, say
from soba.config.loader import Config
from soba.config.providers import EMBEDDED
from soba.core.errors import ConfigError
from soba.core.formatting import plural
from soba.core.offers import Access, RuntimeOffer
from soba.models import embedded
from soba.models.embedded import smollm3
from soba.routing.preset_selection import available_presets, unnamed_ids
from soba.runtimes.detection import detect, runtime_ids
from soba.worker.grant_advice import SUGGESTED_BUDGET
from soba.worker.grants import Grant

_MAX_MODELS_SHOWN = 3
_ACCESS_CHOICES: dict[Access, str] = {
    "none": "No files and no commands",
    "read": "Read one folder, and run commands in a sandbox",
    "write": "Read and change one folder, and run commands in a sandbox",
}


class SharingChoices(Struct, frozen=True):
    """The terms that the owner wants, and whether to download the embedded model for them."""

    grant: Grant
    downloads_model: bool = False


def confirm_new_terms(before: Grant, after: Grant) -> None:
    """Raise ConfigError unless the owner meant the flags for the grant that the hub has picked."""
    say(f"The code is for {before.app} ({before.id}). With your flags, its grant would change:")
    terms.describe_terms(after)
    if not ask_yes_or_no("Change it?", default=False):
        raise ConfigError("Nothing was changed.")


def ask_what_to_share(config: Config, wanted: Grant, parsed: argparse.Namespace) -> SharingChoices:
    """Complete the terms that the flags gave in `wanted`. Raises ConfigError if the owner quits."""
    print("Looking for models and agents on this machine…", flush=True)
    offers = _find_offers(config, parsed.runtime)
    if parsed.runtime:
        terms.confirm_agents(parsed.runtime, NOTHING_PAIRED)
        chosen = offers
    else:
        chosen = [offer for offer in offers if _ask_to_share(offer)]
        wanted = _with_runtimes(config, wanted, offers, chosen)

    downloads = False
    if all(offer.only_embeds for offer in chosen):
        may_download = EMBEDDED not in [offer.id for offer in offers]
        print("Nothing is chosen that can chat." if offers else "No model was found.")
        if may_download and (EMBEDDED in parsed.runtime or not parsed.runtime):
            downloads = _ask_to_download()
        if downloads and not wanted.all_local:
            wanted = replace(wanted, runtimes=tuple(dict.fromkeys([*wanted.runtimes, EMBEDDED])))
        elif downloads and not chosen and any(one.cost_class == "local" for one in offers):
            wanted = replace(wanted, runtimes=(EMBEDDED,))  # and not those that were declined
        elif not (downloads or chosen):
            _confirm_with_nothing(wanted, offers)

    metered = [offer.name for offer in chosen if offer.cost_class == "own-key"]
    if metered and parsed.monthly_budget is None:
        wanted = replace(wanted, monthly_budget=_ask_budget(metered))
    elif not wanted.runtimes:
        wanted = replace(wanted, monthly_budget=0)
    if not parsed.access:
        agents = [offer.name for offer in chosen if offer.family == "agent"]
        wanted = replace(wanted, access=_ask_access(agents))
    if wanted.access != "none" and not wanted.folder:
        wanted = replace(wanted, folder=_ask_folder(config))
    return SharingChoices(wanted, downloads)


def _find_offers(config: Config, named: Sequence[str]) -> list[RuntimeOffer]:
    """The runtimes that work now, the local ones first, including presets that are not named."""
    skipped = unnamed_ids(config) - {one.provider.id for one in available_presets(config)}
    names = named or [name for name in runtime_ids(config) if name not in skipped]
    offers = [
        one for one in asyncio.run(detect(config, names)).offers if one.cost_class != "hosted"
    ]
    return sorted(offers, key=lambda offer: not _is_local_model(offer))


def _is_local_model(offer: RuntimeOffer) -> bool:
    return offer.cost_class == "local" and offer.family == "model"


def _ask_to_share(offer: RuntimeOffer) -> bool:
    names = [model.id for model in offer.models] + [model.id for model in offer.embedding_models]
    shown = ", ".join(names[:_MAX_MODELS_SHOWN])
    if len(names) > _MAX_MODELS_SHOWN:
        shown += f" and {plural(len(names) - _MAX_MODELS_SHOWN, 'other')}"
    cost = {
        "local": "is local, and costs you nothing",
        "subscription": "uses your subscription, and serves only your own tasks",
    }.get(offer.cost_class, "is metered: you pay for what the app uses")
    print()
    say(f"{offer.name} ({shown}) {cost}." if shown else f"{offer.name} {cost}.")
    if offer.family == "agent":
        print(terms.agent_warning(offer.id))
    return ask_yes_or_no(f"Let the app use {offer.name}?", default=_is_local_model(offer))


def _with_runtimes(
    config: Config, wanted: Grant, offers: Sequence[RuntimeOffer], chosen: Sequence[RuntimeOffer]
) -> Grant:
    """Grant what was chosen. A yes to each local runtime is a yes to local runtimes as such."""
    local = [offer for offer in offers if _is_local_model(offer)]
    all_local = bool(local) and all(offer in chosen for offer in local)
    covered = {offer.id for offer in local} - unnamed_ids(config) if all_local else set()
    named = tuple(offer.id for offer in chosen if offer.id not in covered)
    return replace(wanted, runtimes=named, plus_local=all_local and bool(named))


def _ask_to_download() -> bool:
    print(
        f"\nSoba can run a small, weak model here, {embedded.DEFAULT_MODEL}. It is a download of "
        f"{smollm3.PIN.size / 1e9:.1f} GB, and then takes {smollm3.CONVERTED_BYTES / 1e9:.1f} GB."
    )
    try:
        embedded.check(embedded.DEFAULT_MODEL)
    except ConfigError as error:
        print(f"{error}\nThen run this command again.")
        return False
    return ask_yes_or_no("Download it, once the machine is paired?", default=False)


def _confirm_with_nothing(wanted: Grant, offers: Sequence[RuntimeOffer]) -> None:
    # A grant that names nothing covers every local runtime, including those just declined.
    if any(map(_is_local_model, offers)):
        raise ConfigError(NOTHING_PAIRED)
    later = "the runtimes once they work" if wanted.runtimes else "local models that you add later"
    if not ask_yes_or_no(f"Pair anyway, and share {later}?", default=False):
        raise ConfigError(NOTHING_PAIRED)


def _ask_budget(metered: Sequence[str]) -> float:
    print()
    question = f"How many US dollars a month may it spend on {', '.join(metered)}?"
    while True:
        answer = ask(f"{question} [{SUGGESTED_BUDGET}]") or str(SUGGESTED_BUDGET)
        try:
            return amount(answer.removeprefix("$"))
        except ValueError:
            print("Answer with an amount, such as 5 or 2.50.")


def _ask_access(agents: Sequence[str]) -> Access:
    print("\nWhat may the app do with your files? It sees all that it reads.")
    answers: dict[str, Access] = {"": "write"}
    for number, (access, meaning) in enumerate(_ACCESS_CHOICES.items(), 1):
        answers |= {str(number): access, access: access}
        print(f"  {number}  {access:<5}  {meaning}")
    if agents:
        say(f"With none, {' and '.join(agents)} cannot serve.")
    while (answer := ask("Files [3]:").lower()) not in answers:
        print("Answer 1, 2 or 3.")
    return answers[answer]


def _ask_folder(config: Config) -> str:
    while True:
        answer = ask("Which folder? [a new, empty one in ~/soba-apps]")
        try:
            return terms.checked_folder(config.home, answer)
        except ConfigError as error:
            say(str(error))
