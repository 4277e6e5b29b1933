"""Carrying out a plan, in an order that makes it safe to stop at any point and run it again."""

from msgspec.structs import replace

from soba.config.user_file import editing_settings
from soba.config.validation import validate_settings
from soba.config_import.findings import FILES, Findings
from soba.config_import.home_files import HomeFiles
from soba.config_import.plan import ImportPlan, change_settings, plan_import
from soba.config_import.record import ImportRecordEntry, digest, read_record, write_record
from soba.config_import.settings_entries import SettingsEntries
from soba.core.errors import ConfigError, StorageError
from soba.core.text import replace_surrogates


def apply_plan(plan: ImportPlan, findings: Findings) -> None:
    """Make the changes that the user was shown. Raises ConfigError or StorageError."""
    config, home = findings.config, findings.config.home
    values = {one.key: digest(one.item.value) for one in plan.changes if one.action != "remove"}
    with editing_settings(home) as content:
        current = _replanned(plan, findings)
        here, everywhere = (SettingsEntries(content, one) for one in (config.workspace, None))
        for change in plan.changes:
            if change.item.target not in FILES:
                change_settings(here if change.item.origin.folder else everywhere, change)
        validate_settings(content, "The imported settings")
        # The record goes first, so that whatever gets written is known to be an import's.
        for change in plan.changes:
            if change.action != "remove":
                (folder, target, name), origin = change.key, change.item.origin
                earlier = current.record.get(change.key)
                current.record[change.key] = ImportRecordEntry(
                    folder=folder,
                    target=target,
                    name=name,
                    source=replace_surrogates(str(origin.path)),
                    from_repository=origin.is_repository,
                    value=earlier.value if earlier else "",
                    next_value=values[change.key],
                )
        write_record(home, current.record)

    failures, files = [], HomeFiles(home)
    with editing_settings(home):  # for its lock
        record = read_record(home)
        for change in plan.changes:
            item = change.item
            try:
                if item.target in FILES:
                    files.put(item)
            except (OSError, ConfigError) as error:
                cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
                failures.append(f"Cannot write {files.path(item.target, item.name)}: {cause}.")
                continue
            if change.action == "remove":
                record.pop(change.key, None)
            elif change.key in record:
                done = replace(record[change.key], value=values[change.key], next_value="")
                record[change.key] = done
        write_record(home, record)
    if failures:
        raise StorageError(
            f"{' '.join(failures)} The rest was imported. To finish, run the import again."
        )


def _replanned(plan: ImportPlan, findings: Findings) -> ImportPlan:
    """Plan again under the lock. Raises ConfigError if that is not what the user agreed to."""
    current = plan_import(findings)
    if current.changes != plan.changes:
        raise ConfigError("Soba's files changed meanwhile, so nothing was imported. Run it again.")
    return current
