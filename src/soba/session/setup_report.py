"""What is in force of a user's and a project's set-up, and what has not been imported."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from soba.config.loader import Config
from soba.config_import.locations import find_sources
from soba.core.setup_files import SetupFile

_NOUNS = {
    "instructions": "instruction file",
    "skill": "skill",
    "command": "command",
    "agent": "sub-agent",
}


class SetupReport(Struct, frozen=True):
    """A set-up's files, and its items counted by their English noun, such as `MCP server`."""

    files: Sequence[SetupFile]
    loaded: Mapping[str, int]
    not_imported: Mapping[str, int]
    """What `soba config import` would add or update."""

    def summary(
        self, translate: Callable[..., str] = str.format, *, with_rows: bool = False
    ) -> str:
        """One line on all of it, or "" if there is no set-up.

        Pass `with_rows` if `file_rows` follow, so that it does not say where to find them.
        """
        parts = []
        if self.loaded:
            parts.append(translate("Loaded: {items}.", items=_listed(self.loaded, translate)))
        if left_out := sum(not (file.is_loaded or file.is_waiting) for file in self.files):
            items = _listed({"file": left_out}, translate)
            hint = "" if with_rows else " (soba doctor)"
            parts.append(translate("Left out: {items}.", items=items + hint))
        if self.not_imported:
            items = _listed(self.not_imported, translate)
            parts.append(translate("Not imported: {items} (soba config import).", items=items))
        return " ".join(parts)

    def file_rows(self, translate: Callable[..., str] = str.format) -> list[tuple[str, str]]:
        """Each file's path, and its size with the reason if it is not in force in full."""
        rows = []
        for file in self.files:
            size = translate("{count} B", count=format(file.size, ","))
            rows.append((file.path, f"{size}, {file.note}" if file.note else size))
        return rows


def report_setup(
    config: Config, files: Sequence[SetupFile], *, only_in_repository: bool = False
) -> SetupReport:
    """Count `files` and the configured programs, and look for what to import. This blocks.

    With `only_in_repository`, Claude Code's and Codex's files are read only if the repository has
    some. That spares a script's every run the time.
    """
    settings = config.settings
    loaded = Counter(_NOUNS[file.kind] for file in files if file.is_loaded)
    loaded["hook"] = sum(len(group.hooks) for event in astuple(settings.hooks) for group in event)
    loaded["MCP server"] = sum(not entry.disabled for entry in settings.mcp_servers.values())
    sources, pending = find_sources(config.workspace), {}
    if sources.from_repository or (sources.from_user and not only_in_repository):
        from soba.config_import.pending import count_pending

        pending = count_pending(config)
    return SetupReport(files, +loaded, pending)


def _listed(counts: Mapping[str, int], translate: Callable[..., str]) -> str:
    return ", ".join(_counted(noun, count, translate) for noun, count in counts.items())


def _counted(noun: str, count: int, translate: Callable[..., str]) -> str:
    """Write a count with its noun. Each message is spelled out, for `bin/translate` to find."""
    one, many = {
        "file": (translate("1 file"), translate("{count} files", count=count)),
        "instruction file": (
            translate("1 instruction file"),
            translate("{count} instruction files", count=count),
        ),
        "skill": (translate("1 skill"), translate("{count} skills", count=count)),
        "command": (translate("1 command"), translate("{count} commands", count=count)),
        "sub-agent": (translate("1 sub-agent"), translate("{count} sub-agents", count=count)),
        "hook": (translate("1 hook"), translate("{count} hooks", count=count)),
        "rule": (translate("1 rule"), translate("{count} rules", count=count)),
        "MCP server": (translate("1 MCP server"), translate("{count} MCP servers", count=count)),
    }[noun]
    return one if count == 1 else many
