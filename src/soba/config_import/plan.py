"""Comparing what was found with what Soba has, and with what earlier imports added."""

import copy
import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from soba.config.files import read_json_object
from soba.config.loader import Config
from soba.config.path_patterns import MAX_PATTERNS
from soba.config.validation import validate_settings
from soba.config_import import findings as targets
from soba.config_import.claude_code import read_claude_code
from soba.config_import.codex import read_codex
from soba.config_import.command_rules import withhold_wider_rules
from soba.config_import.findings import FILES, SERVERS, Findings, ImportItem, Omission, Origin
from soba.config_import.home_files import HomeFiles
from soba.config_import.locations import short_path, variable_into_repository
from soba.config_import.personal_files import read_personal_files
from soba.config_import.record import ImportRecordEntry, RecordKey, digest, read_record
from soba.config_import.server_choice import servers_for_all, servers_for_workspace
from soba.config_import.settings_entries import SettingsEntries
from soba.config_import.source_files import SourceFiles
from soba.core.errors import ConfigError
from soba.core.formatting import plural
from soba.system.files import resolve_path

_MAX_ENTRY_BYTES = 16 << 10
_LASTING = (SERVERS, targets.DENIED, targets.PRIVATE)

_NOUNS = {
    SERVERS: "MCP server",
    targets.HOOKS: "hook",
    **dict.fromkeys(targets.RULES, "rule"),
    targets.INSTRUCTIONS: "instruction file",
    targets.COMMANDS: "command",
    targets.SKILLS: "skill",
}


class ImportChange(Struct, frozen=True):
    """One thing that an import would do."""

    action: Literal["add", "update", "remove"]
    item: ImportItem
    key: RecordKey


class ImportPlan(Struct):
    """All that an import would do, and what it would leave out."""

    changes: list[ImportChange]
    omissions: list[Omission]
    record: dict[RecordKey, ImportRecordEntry]
    """The record before the changes, without the items that no longer matter."""

    def counts(self, *actions: str) -> dict[str, int]:
        """Count the changes with these actions by their noun, such as "MCP server"."""
        counts = Counter(noun(one.item.target) for one in self.changes if one.action in actions)
        return {word: counts[word] for word in _NOUNS.values() if counts[word]}

    def summary(self) -> str:
        """Count all the changes, such as "add 1 hook, 2 rules; remove 1 hook"."""
        return "; ".join(
            f"{action} {', '.join(plural(count, word) for word, count in counts.items())}"
            for action in ("add", "update", "remove")
            if (counts := self.counts(action))
        )


def noun(target: str) -> str:
    """What one item of a target is called."""
    return _NOUNS[target.partition(".")[0]]


def find_setup(config: Config, *, only_new_skills: bool = False) -> Findings:
    """Read the user's and the repository's Claude Code and Codex files. Raises ConfigError."""
    if name := variable_into_repository(config.workspace):
        raise ConfigError(
            f"{name} names a folder in this repository, whose files would be taken for your own. "
            f"Run: env -u {name} soba config import"
        )
    findings = Findings(config)
    files = SourceFiles(findings)
    read_claude_code(findings, files)
    read_codex(findings, files)
    read_personal_files(findings, files, only_new_skills=only_new_skills)
    withhold_wider_rules(findings)
    return findings


def plan_import(findings: Findings) -> ImportPlan:
    """Work out the changes to Soba's files as they are now. Raises ConfigError."""
    config = findings.config
    content = read_json_object(config.home.config_file) or {}
    validate_settings(content, str(config.home.config_file))
    planner = _Planner(findings)
    rest = [item for item in findings.items if item.target not in (SERVERS, *FILES)]
    everywhere = SettingsEntries(content, None)
    items = [*servers_for_all(findings), *(item for item in rest if not item.origin.folder)]
    planner.plan_settings(everywhere, "", items)
    planner.plan_files([item for item in findings.items if item.target in FILES])
    users = validate_settings({SERVERS: everywhere.get(SERVERS)}, "Your servers")[0][SERVERS]
    items, omissions = servers_for_workspace(findings, users)
    planner.plan.omissions += omissions
    items += [item for item in rest if item.origin.folder]
    here = SettingsEntries(content, config.workspace)
    planner.plan_settings(here, str(config.workspace), items)
    return planner.plan


def change_settings(entries: SettingsEntries, change: ImportChange) -> None:
    """Make a change to a server, a hook or a rule."""
    if change.action == "remove":
        entries.remove(change.item.target, change.item.name)
    else:
        entries.put(change.item.target, change.item.name, copy.deepcopy(change.item.value))


class _Planner:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.plan = ImportPlan([], list(findings.omissions), read_record(findings.config.home))

    def plan_settings(self, entries: SettingsEntries, folder: str, items: list[ImportItem]) -> None:
        """Plan the changes for one folder or for all, and make them in `entries`."""
        record, first = self.plan.record, len(self.plan.changes)
        earlier = [one for one in record.values() if one.folder == folder]
        earlier = [one for one in earlier if one.target not in FILES]
        if not entries.exists:  # deleting all of it is a way to start again
            for imported in earlier:
                del record[imported.key]
            earlier = []
        names = {targets.PRIVATE, *(one.target for one in items), *(one.target for one in earlier)}
        present = {target: entries.get(target) for target in names}
        wanted = self._distinct(folder, self._within_limits(items, present[targets.PRIVATE]))
        for key, item in wanted.items():
            if not item.only_keep:
                self._compare(key, item, present[item.target].get(item.name))
        hashed = {(folder, t, digest(name)): name for t in present for name in present[t]}
        for imported in earlier:
            if imported.key not in wanted and self._is_withdrawn(imported):
                name = hashed.get(imported.key, "")
                self._withdraw(imported, name, present[imported.target].get(name))
        for change in self.plan.changes[first:]:
            change_settings(entries, change)

    def plan_files(self, items: list[ImportItem]) -> None:
        """Plan the instructions, commands and skills. None is ever removed."""
        files = HomeFiles(self._findings.config.home)
        missing = [target for target in FILES if not files.exists(target)]
        self.plan.record = {k: v for k, v in self.plan.record.items() if v.target not in missing}
        sources = {*map(resolve_path, (*self._findings.read, *(one.origin.path for one in items)))}
        for key, item in self._distinct("", items).items():
            try:
                present = files.get(item)
                if present is None or digest(present) != digest(item.value):
                    files.require_own(item, sources)
                    self._compare(key, item, present)
            except (OSError, ConfigError) as error:
                cause = f"{error.strerror}." if isinstance(error, OSError) else error
                path = short_path(files.path(item.target, item.name))
                self._omit(item, f"Cannot write to {path}. {cause}")

    def _within_limits(self, items: list[ImportItem], patterns: dict[str, Any]) -> list[ImportItem]:
        """Leave out what would make the user's file invalid, or let one folder fill it."""
        kept, room, all_patterns = [], targets.MAX_WORKSPACE_BYTES, set(patterns)
        for item in items:
            size = len(json.dumps([item.name, item.value]))
            is_new_pattern = item.target == targets.PRIVATE and item.name not in all_patterns
            if size > _MAX_ENTRY_BYTES:
                self._omit(item, f"It is over {_MAX_ENTRY_BYTES >> 10} KiB, the limit.")
            elif item.origin.folder and size > room:
                self._omit(item, f"One folder can import {targets.MAX_WORKSPACE_BYTES >> 10} KiB.")
            elif is_new_pattern and len(all_patterns) >= MAX_PATTERNS:
                self._omit(item, f"`denyPaths` can have {MAX_PATTERNS} patterns.")
            else:
                kept.append(item)
                room -= size
                if is_new_pattern:
                    all_patterns.add(item.name)
        return kept

    def _distinct(self, folder: str, items: list[ImportItem]) -> dict[RecordKey, ImportItem]:
        """Keep the first item of each name, and report any other that differs from it."""
        found: dict[RecordKey, ImportItem] = {}
        for item in sorted(items, key=lambda item: item.only_keep):
            first = found.setdefault((folder, item.target, digest(item.name)), item)
            if first is not item and not item.only_keep and _differ(first.value, item.value):
                self._omit(item, f"Another in {short_path(first.origin.path)} comes first.")
        return found

    def _compare(self, key: RecordKey, item: ImportItem, present: Any) -> None:
        imported = self.plan.record.get(key)
        if present is None:
            if imported and not imported.next_value:
                self._omit(item, "You have removed or rewritten it since it was imported.")
            else:
                self.plan.changes.append(ImportChange("add", item, key))
        elif (now := digest(present)) == digest(item.value):
            return
        elif imported and now in (imported.value, imported.next_value):
            self.plan.changes.append(ImportChange("update", item, key))
        elif not imported:
            self._omit(item, "Soba already has a different one, which stays.")
        else:
            self._omit(item, "You have edited it since it was imported, so yours stays.")

    def _is_withdrawn(self, imported: ImportRecordEntry) -> bool:
        """Whether an item that was not found this time should be taken out again."""
        source = Path(imported.source)
        for path, target in self._findings.faults:
            if source.is_relative_to(path) and imported.target.startswith(target):
                return False
        if imported.from_repository:
            return True
        # People delete the other agent's set-up once they have moved, which must cost them nothing.
        is_lasting = not imported.folder and imported.target in _LASTING
        return source in self._findings.read and not is_lasting

    def _withdraw(self, imported: ImportRecordEntry, name: str, present: Any) -> None:
        folder = Path(imported.folder) if imported.folder else None
        origin = Origin(Path(imported.source), folder, imported.from_repository)
        if present is None:
            del self.plan.record[imported.key]
        elif digest(present) in (imported.value, imported.next_value):
            item = ImportItem(imported.target, name, present, origin)
            self.plan.changes.append(ImportChange("remove", item, imported.key))
        else:
            reason = "It is gone from there, but you have edited it, so yours stays."
            self._omit(ImportItem(imported.target, name, present, origin), reason)

    def _omit(self, item: ImportItem, reason: str) -> None:
        if item.target in FILES:
            what = ""
        elif item.target.startswith(targets.HOOKS):
            what = f"{item.target.partition('.')[2]} hook {item.value['hooks'][0].get('command')}"
        else:
            what = f"{'MCP server' if item.target == SERVERS else item.target} {item.name}"
        self.plan.omissions.append(Omission(item.origin, what, reason, item.is_restriction))


def _differ(first: Any, second: Any) -> bool:
    try:
        return digest(first) != digest(second)
    except (OSError, ConfigError):
        return True
