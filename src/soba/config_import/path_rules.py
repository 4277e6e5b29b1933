"""Translating Claude Code's `Read` denials into patterns of `denyPaths`."""

import os
import re
from pathlib import Path

from soba.config.path_patterns import parse_pattern
from soba.config_import.findings import PRIVATE, Findings, ImportItem, Origin
from soba.config_import.locations import short_path
from soba.core.errors import ConfigError
from soba.sandbox.private_files import PrivateFiles
from soba.system.git import folders_up_to_root

_NEEDED_BY_PROGRAMS = re.compile(
    r"(^|/)(node_modules|\.?venv|vendor|target|build|dist|\.next|\.git|__pycache__)(/|$)|[.-]lock\b"
)
_WHOLE_TREE = re.compile(r"(?:/|~)/(\*\*/.+)")


def add_read_denial(findings: Findings, origin: Origin, rule: str, text: str) -> None:
    """Translate the denial `Read(text)`."""
    what = f"deny {rule}"
    if text.startswith("!"):
        reason = "In `denyPaths`, an exception would also lift your other patterns."
        findings.omit(origin, what, reason)
        return
    if not text.isprintable():
        findings.omit(origin, what, "It has a character that cannot be shown.", restriction=True)
        return
    if found := _WHOLE_TREE.fullmatch(text):
        reason = "It holds only in the workspace, as Soba would search the disk for every command."
        findings.omit(origin, what, reason, restriction=True)
        text = found[1]
    workspace = findings.config.workspace
    projects = [workspace, folders_up_to_root(workspace)[-1]]
    for pattern in _anchor(text, origin, workspace):
        try:
            parse_pattern(pattern)
            PrivateFiles([pattern], projects, [workspace])
        except ValueError as error:
            findings.omit(
                origin, what, f"As a pattern of `denyPaths`, it {error}.", restriction=True
            )
        except ConfigError:
            findings.omit(origin, what, "It covers this whole workspace.", restriction=True)
            findings.items.append(ImportItem(PRIVATE, pattern, pattern, origin, only_keep=True))
        else:
            caution = "Builds and tests cannot read this either, so they may fail."
            is_needed = _NEEDED_BY_PROGRAMS.search(text)
            findings.add(PRIVATE, pattern, pattern, origin, caution if is_needed else "")


def _anchor(text: str, origin: Origin, workspace: Path) -> list[str]:
    """Respell a pattern so that it starts from the same folder in Soba."""
    if text.startswith("//"):
        return [text[1:]]
    if text.startswith("~/"):
        return [text]
    if text.startswith("/"):
        if origin.folder:
            return [f".{text}" if origin.folder == workspace else _literal(origin.folder) + text]
        # Claude Code starts from the file's folder, which is rarely what its author meant.
        return [_literal(origin.path.parent) + text, text]
    if text.startswith("../") and origin.folder:
        folder = origin.folder
        while text.startswith("../"):
            folder, text = folder.parent, text[3:]
        return [os.path.join(_literal(folder), text)]
    # In Claude Code `./` anchors nothing, and `name/**` matches a folder at any depth.
    text = text.removeprefix("./")
    if re.fullmatch(r"[^/]+/\*\*", text):
        return [f"**/{text}"]
    escaped = f"\\{text}" if text.startswith(("!", "#", "~")) else text
    if "/" in text.rstrip("/") and origin.folder not in (None, workspace):
        return [f"{_literal(origin.folder or workspace)}/{text}", escaped]
    return [escaped]


def _literal(folder: Path) -> str:
    return re.sub(r"[*?\[\\{]", r"\\\g<0>", short_path(folder))
