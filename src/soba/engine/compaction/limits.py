"""The token limits that compaction works to, fitted to one model's window."""

from msgspec import Struct

from soba.config.loader import Config
from soba.config.settings import CompactionSettings

# From this hard limit up, the defaults need no shrinking.
_LARGE_HARD_LIMIT = 48_000


class CompactionLimits(Struct, frozen=True, kw_only=True):
    """The token thresholds that decide when to compact and how much history to keep."""

    settings: CompactionSettings
    window: int
    hard: int
    """The most tokens that a request may hold."""
    soft: int
    """The size from which compaction starts automatically."""
    keep: int
    """The tokens of recent history that compaction leaves as they are."""
    min_tokens: int
    """The size below which no optional compaction happens."""
    min_savings: int
    """The fewest tokens that an optional compaction must free."""
    violations: tuple[str, ...]
    """The validation rules that the user's settings break. If there are any, compaction is off."""

    @property
    def warning(self) -> str:
        """The message that tells the user which settings have disabled compaction."""
        return f"Compaction disabled: config validation failed: {'; '.join(self.violations)}"

    def is_worthwhile(self, before: int, after: int) -> bool:
        """Whether shrinking from `before` to `after` tokens justifies an optional compaction."""
        savings = before - after
        enough = savings >= max(self.min_savings, before * self.settings.min_savings_ratio)
        return enough and savings > 0 and before >= self.min_tokens


def compaction_limits(config: Config, window: int, output: int) -> CompactionLimits:
    """Work out the compaction limits for a model's window and output limit, both in tokens.

    A default shrinks to fit a small window. A value that the user gave is never changed.
    """
    settings = config.settings
    compaction = settings.compaction

    def cap_default(key: str, value: int, maximum: int) -> int:
        return value if f"compaction.{key}" in config.sources else max(0, min(value, maximum))

    max_reserve = min(window // 8, (window - output) // 4)
    reserve = cap_default("safetyReserveTokens", compaction.safety_reserve_tokens, max_reserve)
    hard = window - output - reserve
    keep = cap_default(
        "keepRecentTokens",
        compaction.keep_recent_tokens,
        hard if hard >= _LARGE_HARD_LIMIT else hard // 4,
    )
    min_tokens = cap_default(
        "minTokensForAutoCompact", compaction.min_tokens_for_auto_compact, hard * 2 // 3
    )
    rules = [
        (size is None or size > 0, f"{name} ({size}) must be > 0")
        for name, size in (
            ("contextWindow", settings.context_window),
            ("maxOutputTokens", settings.max_output_tokens),
        )
    ]
    output_setting = "maxCompletionTokens" if settings.max_completion_tokens else "maxOutputTokens"
    rules += [
        (reserve >= 0, f"safetyReserveTokens ({reserve}) must be >= 0"),
        (
            hard > 0,
            f"{output_setting} ({output}) + safetyReserveTokens ({reserve}) "
            f"must be < contextWindow ({window})",
        ),
        (keep < hard, f"keepRecentTokens ({keep}) must be < hard limit ({hard})"),
    ]
    return CompactionLimits(
        settings=compaction,
        window=window,
        hard=hard,
        soft=min(hard - 1, max(min_tokens, int(hard * compaction.auto_compact_threshold_ratio))),
        keep=keep,
        min_tokens=min_tokens,
        min_savings=cap_default(
            "minReclaimableTokens", compaction.min_reclaimable_tokens, hard // 4
        ),
        violations=tuple(rule for holds, rule in rules if not holds),
    )
