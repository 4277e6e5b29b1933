"""The token limits that compaction works to, fitted to one model's window."""

from msgspec import Struct

from soba.config.loader import Config
from soba.config.settings import Compaction

# From this hard limit up, the defaults need no shrinking.
_ROOMY = 48_000


class CompactionLimits(Struct, frozen=True, kw_only=True):
    settings: Compaction
    window: int
    hard: int
    soft: int
    keep: int
    least_used: int
    least_gain: int
    broken: tuple[str, ...]
    """The rules that the user's values break. With any, compaction is off."""

    @property
    def warning(self) -> str:
        return f"Compaction disabled: config validation failed: {'; '.join(self.broken)}"

    def worthwhile(self, before: int, after: int) -> bool:
        gain = before - after
        enough = gain >= max(self.least_gain, before * self.settings.min_savings_ratio)
        return enough and gain > 0 and before >= self.least_used


def limits_for(config: Config, window: int, output: int) -> CompactionLimits:
    """A default shrinks to fit a small window. A value that the user gave is never changed."""
    settings = config.settings
    given = settings.compaction

    def fitted(key: str, value: int, most: int) -> int:
        return value if f"compaction.{key}" in config.sources else max(0, min(value, most))

    most_reserve = min(window // 8, (window - output) // 4)
    reserve = fitted("safetyReserveTokens", given.safety_reserve_tokens, most_reserve)
    hard = window - output - reserve
    keep = fitted(
        "keepRecentTokens", given.keep_recent_tokens, hard if hard >= _ROOMY else hard // 4
    )
    least_used = fitted("minTokensForAutoCompact", given.min_tokens_for_auto_compact, hard * 2 // 3)
    rules = [
        (size is None or size > 0, f"{name} ({size}) must be > 0")
        for name, size in (
            ("contextWindow", settings.context_window),
            ("maxOutputTokens", settings.max_output_tokens),
        )
    ]
    named = "maxCompletionTokens" if settings.max_completion_tokens else "maxOutputTokens"
    rules += [
        (reserve >= 0, f"safetyReserveTokens ({reserve}) must be >= 0"),
        (
            hard > 0,
            f"{named} ({output}) + safetyReserveTokens ({reserve}) "
            f"must be < contextWindow ({window})",
        ),
        (keep < hard, f"keepRecentTokens ({keep}) must be < hard limit ({hard})"),
    ]
    return CompactionLimits(
        settings=given,
        window=window,
        hard=hard,
        soft=min(hard - 1, max(least_used, int(hard * given.auto_compact_threshold_ratio))),
        keep=keep,
        least_used=least_used,
        least_gain=fitted("minReclaimableTokens", given.min_reclaimable_tokens, hard // 4),
        broken=tuple(rule for holds, rule in rules if not holds),
    )
