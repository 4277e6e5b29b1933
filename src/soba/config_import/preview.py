"""The text that shows a plan before the user agrees to it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.config.masking import mask_text
from soba.config_import import findings as targets
from soba.config_import.findings import Omission
from soba.config_import.home_files import HomeFiles
from soba.config_import.locations import short_path
from soba.config_import.plan import ImportChange, ImportPlan
from soba.core.secrets import MASK
from soba.system.git import folders_up_to_root

Line = tuple[str, str | None]
"""A line's text and its colour."""

_SIGNS = {"add": "+", "update": "~", "remove": "-"}
_MAX_LABEL_LENGTH = 200
_MAX_LINE_LENGTH = 64 << 10  # more than any entry that can be imported


def preview_lines(plan: ImportPlan, config: Config) -> Iterator[Line]:
    """Yield the lines, with secrets masked and every character visible.

    What matters most comes last, where a long list does not push it off the screen.
    """
    secrets = known_secrets(config)
    for text, colour in _lines(plan, config):
        text = text[:_MAX_LINE_LENGTH]
        visible = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
        yield mask_text(visible, secrets), colour


def _lines(plan: ImportPlan, config: Config) -> Iterator[Line]:
    omissions, workspace = list(dict.fromkeys(plan.omissions)), config.workspace
    if others := [one for one in omissions if not one.is_restriction]:
        yield "Not carried over:", "bold"
        yield from _omission_lines(others, workspace, None)
    if changes := [one for one in plan.changes if not one.item.origin.folder]:
        yield f"For every folder, in {short_path(config.home.config)}:", "bold"
        yield from _change_lines(changes, config)
    if changes := [one for one in plan.changes if one.item.origin.folder]:
        yield f"For {short_path(workspace)} only, under `workspaces` in your settings:", "bold"
        yield from _change_lines(changes, config)
        if (top := folders_up_to_root(workspace)[-1]) != workspace:
            yield (
                f"This is a subfolder. To start Soba in {short_path(top)}, import there too.",
                None,
            )
            yield "", None
    if restrictions := [one for one in omissions if one.is_restriction]:
        yield "RESTRICTIONS THAT WILL NOT HOLD IN SOBA, and files that could not be read:", "red"
        yield from _omission_lines(restrictions, workspace, "red")


def _omission_lines(
    omissions: Iterable[Omission], workspace: Path, colour: str | None
) -> Iterator[Line]:
    grouped: dict[Path, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one in omissions:
        grouped[one.origin.path][one.reason].append(one.what)
    for path, reasons in grouped.items():
        yield f"  {_shown(path, workspace)}", None
        for reason, labels in reasons.items():
            for label in filter(None, labels):
                yield f"    {_shortened(label)}", colour
            yield f"      {reason}", "dim"
    yield "", None


def _change_lines(changes: Iterable[ImportChange], config: Config) -> Iterator[Line]:
    grouped = defaultdict(list)
    for change in changes:
        grouped[change.item.origin.path].append(change)
    for path, own in grouped.items():
        whose = ", the repository's" if own[0].item.origin.is_repository else ""
        yield f"  From {_shown(path, config.workspace)}{whose}", None
        for change in own:
            item, is_removal = change.item, change.action == "remove"
            colour = "red" if is_removal else "green"
            yield f"    {_SIGNS[change.action]} {_describe(change, config)}", colour
            yield from ((f"      ! {caution}", "yellow") for caution in item.cautions)
            if is_removal and item.is_restriction:
                yield "      ! Removing this may lift a restriction.", "yellow"
    yield "", None


def _describe(change: ImportChange, config: Config) -> str:
    item, value = change.item, change.item.value
    if item.target in targets.FILES:
        path = HomeFiles(config.home).path(item.target, item.name)
        name = path.relative_to(config.home.config)
        if item.target == targets.SKILLS:
            return f"{name}/ (files: {len(value.files)})"
        return f"{name} (lines: {len(value.splitlines())})"
    if item.target == targets.SERVERS:
        # A repository's `env` and `headers` are there to be checked. The user's are private.
        if item.is_users_copy or change.action == "remove" or not item.origin.is_repository:
            value = value | {
                key: {name: _masked_value(text) for name, text in value[key].items()}
                for key in ("env", "headers")
                if isinstance(value.get(key), dict)
            }
        return f"{item.target}.{item.name}: {json.dumps(value, ensure_ascii=False)}"
    return f"{item.target}: {json.dumps(value, ensure_ascii=False)}"


def _masked_value(text: str) -> str:
    """Mask all but the references to variables, and a scheme such as `Bearer`."""
    parts = re.split(r"(\$\{[\w:]+(?::-)?\})", text)
    return "".join(
        part if index % 2 or part.strip().lower() in ("", "bearer", "basic") else MASK
        for index, part in enumerate(parts)
    )


def _shortened(label: str) -> str:
    """Cut a long label between words, so that no part of a key escapes its mask."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[:_MAX_LABEL_LENGTH].rpartition(' ')[0]} …"


def _shown(path: Path, workspace: Path) -> str:
    is_home = short_path(workspace) == "~"
    if path.is_relative_to(workspace) and not is_home:
        return str(path.relative_to(workspace))
    return short_path(path)
