"""Published limits and prices for exact model ids, for vendors whose listings leave them out.

They come from `profiles.json`, and from the copy that `soba models --refresh` saves.
"""

import functools
import os
import stat
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from soba.config.home import find_home
from soba.core.models import PriceTier, Pricing, ReasoningSupport
from soba.models.listing import ListedModel

FORMAT_VERSION = 1
SHIPPED_FILE = os.path.join(os.path.dirname(__file__), "profiles.json")
MAX_FILE_BYTES = 4 << 20

MAKERS = ("openai", "anthropic", "deepseek", "kimi", "gemini", "alibaba")
"""The vendors whose ids name the same model at any server, in order of precedence.

The other providers host open models, under ids that local servers use with limits of their own.
"""
ANY_PROVIDER = "*"
"""The section of the compatibility features that a model needs behind any gateway."""

_MIN_PRICE, _MAX_PRICE = 0.0001, 10_000
_MIN_WINDOW, _MIN_OUTPUT, _MAX_TOKENS = 2048, 256, 20_000_000


class EmbeddingProfile(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What a catalogue says about an embedding model."""

    max_input: int
    price: float | None = None
    """In US dollars per million tokens."""

    def __post_init__(self) -> None:
        if not 0 < self.max_input <= _MAX_TOKENS:
            raise ValueError(f"{self.max_input} tokens is not a plausible limit")
        if self.price is not None and not _MIN_PRICE <= self.price <= _MAX_PRICE:
            raise ValueError(f"${self.price:g} for a million tokens is not a plausible price")


class Profile(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """Everything that a catalogue can say about a model. Decoding checks that it is plausible."""

    context_window: int | None = None
    max_output: int | None = None
    vision: bool | None = None
    reasoning: ReasoningSupport | None = None
    thinks_by_default: bool | None = None
    pricing: Pricing | None = None
    cheaper_off_peak: bool = False
    compatibility: tuple[Literal["cache_markers"], ...] = ()
    vendor_only: bool = False
    """The model is retired or resold, so the profile selects no provider and fits no other."""
    embedding: EmbeddingProfile | None = None
    """Set for an embedding model, in place of the limits and prices above."""

    def __post_init__(self) -> None:
        for count, least in ((self.context_window, _MIN_WINDOW), (self.max_output, _MIN_OUTPUT)):
            if count is not None and not least <= count <= _MAX_TOKENS:
                raise ValueError(f"{count} tokens is not a plausible limit")
        # A price of nothing, or next to nothing, would keep a cost limit from ever being reached.
        tiers: tuple[Pricing | PriceTier, ...] = (
            (self.pricing, *self.pricing.tiers) if self.pricing else ()
        )
        for rates in tiers:
            for price in (rates.input, rates.output, rates.cache_read, rates.cache_write):
                if price is not None and not _MIN_PRICE <= price <= _MAX_PRICE:
                    raise ValueError(f"${price:g} for a million tokens is not a plausible price")


Profiles = dict[str, dict[str, Profile]]
"""Profiles by provider, and then by model."""


class ProfileFile(Struct, frozen=True):
    """The stored form of the shipped profiles and of the refreshed ones."""

    version: int
    date: datetime
    source: str
    providers: dict[str, msgspec.Raw]
    """Left undecoded, as a run needs only one model of a few providers."""


class _Version(Struct):
    version: int


class _Refreshed(Struct, frozen=True):
    profiles: Profiles = {}
    is_current: bool = False
    """It is no older than the shipped profiles, and so overrides them."""
    problem: str | None = None


def refreshed_file() -> Path:
    """Where `soba models --refresh` saves the profiles."""
    return find_home().state / "catalogue.json"


def refreshed_file_problem() -> str | None:
    """Say why the refreshed profiles are ignored, if they exist and cannot be used."""
    return _refreshed().problem


def shipped_date() -> datetime:
    """When the shipped profiles were made."""
    return _shipped_file().date


def shipped_profiles() -> Profiles:
    """Decode every shipped profile."""
    return _decode_sections(_shipped_file())


def all_profiles() -> Profiles:
    """Return every profile that is in force, shipped or refreshed."""
    shipped, refreshed = shipped_profiles(), _refreshed()
    older, newer = shipped, refreshed.profiles
    if not refreshed.is_current:
        older, newer = newer, older
    return {name: older.get(name, {}) | newer.get(name, {}) for name in shipped | older | newer}


def is_known_at(provider: str, model: str) -> bool:
    """Whether the shipped profiles have this exact id as one of a provider's own models.

    The answer can select a provider, so the refreshed profiles have no say in it.
    """
    found = _shipped(provider, model)
    return bool(found and found.context_window and not found.vendor_only)


def vendors_of(model: str) -> list[str]:
    """Return the makers at which this exact model id is known."""
    return [name for name in MAKERS if is_known_at(name, model)]


def find_profile(provider: str | None, model: str) -> ListedModel | None:
    """Return the profile of a model at a provider, or None if there is none.

    Prices and reasoning controls belong to one vendor, so a provider with no profile of its own for
    the model gets its maker's without them. None is a provider that has no profiles.
    """
    refreshed = _refreshed()
    # Vertex AI takes this publisher in the address, and so is asked for the same id either way.
    key = model.removeprefix("anthropic/") if provider == "vertex" else model

    def find(name: str) -> Profile | None:
        saved = refreshed.profiles.get(name, {}).get(key)
        return saved if saved and refreshed.is_current else _shipped(name, key) or saved

    own = find(provider) if provider else None
    makers = (found for name in MAKERS if (found := find(name)) and not found.vendor_only)
    general, anywhere = own or next(makers, None), find(ANY_PROVIDER)
    if not (general or anywhere):
        return None
    own, general, anywhere = (found or Profile() for found in (own, general, anywhere))
    if general.embedding:
        price = own.embedding.price if own.embedding else None
        return ListedModel(
            id=model,
            context_window=general.embedding.max_input,
            pricing=Pricing(price, 0) if price else None,
            embeds=True,
        )
    return ListedModel(
        id=model,
        context_window=general.context_window,
        max_output=general.max_output,
        vision=general.vision,
        thinks_by_default=general.thinks_by_default,
        compatibility=(*own.compatibility, *anywhere.compatibility),
        reasoning=own.reasoning,
        pricing=own.pricing,
        cheaper_off_peak=own.cheaper_off_peak,
    )


@functools.cache
def _shipped_file() -> ProfileFile:
    with open(SHIPPED_FILE, "rb") as file:
        return msgspec.json.decode(file.read(), type=ProfileFile)


@functools.cache
def _shipped_section(provider: str) -> dict[str, msgspec.Raw]:
    section = _shipped_file().providers.get(provider, b"{}")
    return msgspec.json.decode(section, type=dict[str, msgspec.Raw])


def _shipped(provider: str, model: str) -> Profile | None:
    found = _shipped_section(provider).get(model)
    return None if found is None else msgspec.json.decode(found, type=Profile)


def _decode_sections(file: ProfileFile) -> Profiles:
    decoder = msgspec.json.Decoder(dict[str, Profile])
    return {name: decoder.decode(section) for name, section in file.providers.items()}


def _refreshed() -> _Refreshed:
    """The refreshed profiles, read again once their file changes, as a hub runs for months."""
    path = refreshed_file()
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            return _ignored(path, f"it is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
        return _read_refreshed(path, (status.st_ino, status.st_ctime_ns, status.st_size))
    except (FileNotFoundError, NotADirectoryError):
        return _Refreshed()
    except OSError as error:
        return _ignored(path, f"it cannot be read ({error.strerror})")


@functools.lru_cache(maxsize=1)
def _read_refreshed(path: Path, revision: tuple[int, ...]) -> _Refreshed:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=_Version).version) != FORMAT_VERSION:
            return _ignored(path, f"its format, version {version}, is another release's")
        file = msgspec.json.decode(content, type=ProfileFile)
        if not file.date.tzinfo:
            raise ValueError("its date has no time zone")
        return _Refreshed(_decode_sections(file), is_current=file.date >= shipped_date())
    except (ValueError, RecursionError) as error:
        return _ignored(path, f"it is damaged ({error})")


def _ignored(path: Path, reason: str) -> _Refreshed:
    return _Refreshed(
        problem=f"{path} is ignored, as {reason}. To replace it, run: soba models --refresh"
    )
