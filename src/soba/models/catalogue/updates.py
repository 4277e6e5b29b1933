"""Applying newer profiles to older ones, saying what changed, and encoding the result."""

from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from soba.core.models import PriceTier, Pricing
from soba.models.profiles import FORMAT_VERSION, Profile, Profiles
from soba.models.reasoning import control_names


class CatalogueChanges(Struct, frozen=True):
    """What an update did. A model is named as `provider/id`."""

    added: list[str]
    changed: dict[str, str]
    """How each model's profile differs."""
    skipped: dict[str, str]
    """Why each faulty entry was left out, by its key in the catalogue."""

    def lines(self) -> list[str]:
        """Describe each change on a line. A key can be any text, so it is quoted."""
        return [
            *(f"added {model}" for model in self.added),
            *(f"changed {model}: {how}" for model, how in self.changed.items()),
            *(f"skipped {key[:200]!r}: {why}" for key, why in self.skipped.items()),
        ]


def apply_update(older: Profiles, newer: Profiles) -> Profiles:
    """Merge two sets of profiles. A model or a fact that the newer one lacks is kept."""
    merged = {provider: dict(models) for provider, models in older.items()}
    for provider, models in newer.items():
        section = merged.setdefault(provider, {})
        for model, profile in models.items():
            section[model] = _updated(section[model], profile) if model in section else profile
    return merged


def _updated(old: Profile, new: Profile) -> Profile:
    if old.embedding and new.embedding and not new.embedding.price:
        new = replace(new, embedding=replace(new.embedding, price=old.embedding.price))
    return replace(
        old,
        **{name: value for name, value in asdict(new).items() if value is not None}
        | {
            "cheaper_off_peak": (new if new.pricing else old).cheaper_off_peak,
            # A profile that other servers have relied on stays theirs, even once it is retired.
            "vendor_only": old.vendor_only and new.vendor_only,
        },
    )


def compare(before: Profiles, after: Profiles, skipped: dict[str, str]) -> CatalogueChanges:
    """Describe how the limits, prices and abilities in `after` differ from those in `before`."""
    added, changed = [], {}
    for provider, models in after.items():
        for model, profile in sorted(models.items()):
            if not (profile.context_window or profile.embedding):
                continue  # another id of a model, which only gives it a feature
            if not (old := before.get(provider, {}).get(model)):
                added.append(f"{provider}/{model}")
            elif difference := _difference(old, profile):
                changed[f"{provider}/{model}"] = difference
    return CatalogueChanges(added, changed, skipped)


def _difference(old: Profile, new: Profile) -> str:
    was, now = _facts(old), _facts(new)
    return "; ".join(f"{name} {was[name]} -> {now[name]}" for name in was if was[name] != now[name])


def _facts(profile: Profile) -> dict[str, str]:
    pricing, answers = profile.pricing, {True: "yes", False: "no", None: "unknown"}
    tiers = pricing.tiers if pricing else ()
    embedding = profile.embedding
    return {
        "window": str(embedding.max_input if embedding else profile.context_window or "unknown"),
        "embedding price": f"${embedding.price:g}" if embedding and embedding.price else "unknown",
        "output": str(profile.max_output or "unknown"),
        "price": _rates(pricing) if pricing else "unknown",
        "price tiers": ", ".join(f"{_rates(tier)} above {tier.above}" for tier in tiers) or "none",
        "cheaper off-peak": answers[profile.cheaper_off_peak],
        "reasoning": " ".join(control_names(profile.reasoning)) or "none",
        "thinks by default": answers[profile.thinks_by_default],
        "images": answers[profile.vision],
    }


def _rates(rates: Pricing | PriceTier) -> str:
    cache = {"cache read": rates.cache_read, "cache write": rates.cache_write}
    known = ", ".join(f"{name} ${price:g}" for name, price in cache.items() if price)
    return f"${rates.input:g}/${rates.output:g}" + (f" ({known})" if known else "")


def encode_profiles(profiles: Profiles, date: datetime, source: str) -> bytes:
    """Encode a `ProfileFile`, with a line for each model so that a diff can be reviewed."""
    encode = msgspec.json.encode

    def section(provider: str) -> bytes:
        lines = (
            b"  %b: %b" % (encode(m), encode(p)) for m, p in sorted(profiles[provider].items())
        )
        return b"%b: {\n%b\n}" % (encode(provider), b",\n".join(lines))

    heading = encode({"version": FORMAT_VERSION, "date": date, "source": source})
    return b'%b,"providers":{\n%b\n}}\n' % (heading[:-1], b",\n".join(map(section, profiles)))
