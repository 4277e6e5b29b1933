"""The servers, hooks and rules in the user's `config.json`, as a place that an import writes to."""

from pathlib import Path
from typing import Any

from soba.config.user_file import workspace_entries, workspace_entry
from soba.config_import.findings import HOOKS, SERVERS
from soba.config_import.hooks import hook_name


class SettingsEntries:
    """The entries at the top of a valid file's `content`, or with `folder` under `workspaces`."""

    def __init__(self, content: dict[str, Any], folder: Path | None) -> None:
        self._content, self._folder = content, folder
        self._holders = workspace_entries(content, folder) if folder else [content]

    @property
    def exists(self) -> bool:
        """Whether the file, or the folder's entry, has anything in it."""
        return any(self._holders)

    def get(self, target: str) -> dict[str, Any]:
        """Map each entry's name to its value. A hook's value is a group with that hook alone."""
        found: dict[str, Any] = {}
        for holder in self._holders:
            values = _container(holder, target) or {}
            if target == SERVERS:
                found |= values
            elif target.startswith(HOOKS):
                for group in values:
                    matcher = group.get("matcher") or ""
                    for hook in group["hooks"]:
                        found[hook_name(matcher, hook)] = group | {"hooks": [hook]}
            else:
                found |= {rule: rule for rule in values}
        return found

    def put(self, target: str, name: str, value: Any) -> None:
        """Replace the entry of this name in its place, or else add it."""
        if self._replace(target, name, value):
            return
        if self._folder and not self._holders:
            self._holders = [workspace_entry(self._content, self._folder)]
        holder, (section, _, event) = self._holders[-1], target.partition(".")
        if target == SERVERS:
            holder.setdefault(SERVERS, {})[name] = value
        elif event:
            holder.setdefault(section, {}).setdefault(event, []).append(value)
        else:
            holder.setdefault(target, []).append(value)

    def remove(self, target: str, name: str) -> None:
        """Take out the entry of this name."""
        self._replace(target, name, None)

    def _replace(self, target: str, name: str, value: Any) -> bool:
        """Replace an entry, or with None remove it. Return whether there was one."""
        for holder in reversed(self._holders):
            values: Any = _container(holder, target) or {}
            if target.startswith(HOOKS):
                for group in values:
                    names = [hook_name(group.get("matcher") or "", one) for one in group["hooks"]]
                    if name in names:
                        index = names.index(name)
                        group["hooks"][index : index + 1] = value["hooks"] if value else []
                        if not group["hooks"]:
                            values.remove(group)
                        return True
            elif name in values:
                key = name if target == SERVERS else values.index(name)
                if value is None:
                    del values[key]
                else:
                    values[key] = value
                return True
        return False


def _container(holder: dict[str, Any], target: str) -> Any:
    section, _, event = target.partition(".")
    return (holder.get(section) or {}).get(event) if event else holder.get(section)
