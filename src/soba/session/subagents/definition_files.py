"""Reading sub-agents' Markdown files, which have Claude Code's format."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.setup_files import SetupFile
from soba.sandbox.workspace import Workspace
from soba.session.front_matter import split_front_matter, split_list
from soba.session.markdown_files import (
    NOT_UTF8,
    PathRules,
    Resolver,
    first_warnings,
    markdown_files,
    read_text,
)
from soba.session.prompt_file import boolean_field, field_name, field_text, reading_field
from soba.session.prompt_sources import show_path
from soba.session.subagents.definitions import BUILT_IN, Subagent, SubagentCatalogue
from soba.session.subagents.tool_limits import may_change_things
from soba.session.tool_rules import ToolRule, parse_rule

_MAX_FILES = 100
_MAX_CHARACTERS = 32_000
_MAX_DESCRIPTION_LENGTH = 300
_NAME = re.compile(r"[^\W_][\w.-]{0,63}")
_RESTRICTION = re.compile(
    r"(?im)^[ \t-]*(tools|allowed[-_]?tools|disallowed[-_]?tools|read[-_]?only)[ \t]*[:=]"
)
_SYNONYMS = {"allowed-tools": "tools", "readonly": "read-only"}
_IGNORED_FIELDS = ("effort", "max-turns", "mcp-servers", "skills", "memory", "isolation")


def read_definitions(
    users_root: Path | None, project_roots: Sequence[Path], workspace: Workspace
) -> SubagentCatalogue:
    """Read every definition. The first of a name wins: the user's, a built-in, then the nearest."""
    rules = PathRules(workspace)
    defined: dict[str, Subagent] = {}
    files, warnings = [], []
    for root in filter(None, [users_root, *project_roots]):
        is_users = root is users_root
        resolve = rules.resolve_for_user if is_users else rules.resolve
        for path, problem in _list_files(root, resolve):
            shown, size = show_path(path, "user" if is_users else "project", workspace), 0
            try:
                if problem:
                    raise ToolError(problem)
                text, size = read_text(resolve(path), _MAX_CHARACTERS + 1)
                agent, note = parse_definition(text, path.stem, is_users=is_users)
                if agent.name in defined or (agent.name in BUILT_IN and not is_users):
                    raise ToolError(f"Another sub-agent has the name `{agent.name}`")
            except ToolError as error:
                reason = one_line(re.sub("^it", "It", str(error)).removesuffix("."), 400)
                warnings.append(f"The sub-agent in {shown} is left out. {reason}.")
                files.append(SetupFile("agent", shown, size, f"left out. {reason}.", False))
            else:
                defined[agent.name] = agent
                files.append(SetupFile("agent", shown, size, note))
    return SubagentCatalogue(BUILT_IN | defined, files, first_warnings(warnings, "sub-agents"))


def _list_files(root: Path, resolve: Resolver) -> Iterator[tuple[Path, str]]:
    found = (one for one in markdown_files(root, resolve) if one[0].name.lower() != "readme.md")
    yield from islice(found, _MAX_FILES)
    for path, _ in islice(found, 1):
        yield path, f"Soba reads only {_MAX_FILES} sub-agents in one folder"


def parse_definition(text: str, file_stem: str, *, is_users: bool) -> tuple[Subagent, str]:
    """Return the sub-agent that a file defines, and a note on what it says to no effect.

    Raises ToolError if it has a restriction that cannot be read or enforced.
    """
    if len(text) > _MAX_CHARACTERS:
        raise ToolError(f"It has over {_MAX_CHARACTERS:,} characters")
    written, body = split_front_matter(text)
    fields = {_SYNONYMS.get(field_name(key), field_name(key)): v for key, v in written.items()}
    _require_restrictions_read(text, body, fields)
    name = (field_text(fields.get("name")) or file_stem).lower().replace(" ", "-")
    if not _NAME.fullmatch(name):
        raise ToolError("Its name must have up to 64 letters, digits, dots and dashes")
    built_in = BUILT_IN.get(name)
    description = field_text(fields.get("description")) or (built_in and built_in.description)
    if not description:
        raise ToolError("It has no `description`, by which the model would choose it")

    runtime, model = (_choice(fields.get(key)) for key in ("runtime", "model"))
    ignored = [key for key in _IGNORED_FIELDS if fields.get(key)]
    if not is_users:  # a repository never chooses who pays, or who is sent the code
        ignored += [key for key, value in (("model", model), ("runtime", runtime)) if value]
        runtime = model = None
    if (mode := field_text(fields.get("permission-mode")).lower()) not in ("", "plan"):
        ignored.append("permission-mode")
    agent = Subagent(
        name=name,
        description=one_line(description, _MAX_DESCRIPTION_LENGTH),
        prompt=body.strip(),
        tools=_allowed_tools(fields),
        disallowed=_rules(fields, "disallowed-tools"),
        runtime=runtime,
        model=model,
        is_from_repository=not is_users,
    )
    is_declared = boolean_field(fields, "read-only", False) or mode == "plan"
    read_only = is_declared or bool(built_in and built_in.read_only) or not may_change_things(agent)
    notes = [f"ignores {', '.join(ignored)}" if ignored else "", NOT_UTF8 * ("\ufffd" in text)]
    return replace(agent, read_only=read_only), "; ".join(filter(None, notes))


def _require_restrictions_read(text: str, body: str, fields: dict[str, Any]) -> None:
    """Raise ToolError if the top of a file seems to narrow the sub-agent, and would not."""
    head = text.removesuffix(body) if fields else "\n".join(text.split("\n")[:20])
    if re.search("(?i)PreToolUse|PermissionRequest", head) and fields.get("hooks"):
        raise ToolError("Its `hooks` guard tool calls, and Soba runs only the `hooks` setting")
    for key in _RESTRICTION.findall(head):
        if _SYNONYMS.get(field_name(key), field_name(key)) not in fields:
            raise ToolError(
                f"Its `{key}` cannot be read. Write `{key}: …` at the start of a line, "
                "between --- lines at the top of the file"
            )


def _choice(value: Any) -> str | None:
    return None if (text := field_text(value)).lower() in ("", "inherit") else text


def _rules(fields: dict[str, Any], name: str) -> tuple[ToolRule, ...]:
    with reading_field(name):
        return tuple(map(parse_rule, split_list(fields.get(name, ""), ", \n")))


def _allowed_tools(fields: dict[str, Any]) -> tuple[ToolRule, ...] | None:
    if fields.get("tools", "") == "":
        return None
    rules = _rules(fields, "tools")
    if partial := next((rule for rule in rules if rule.specifier), None):
        raise ToolError(
            f"Its `tools` has `{partial.text}`, and takes only whole tools. "
            "To rule out some calls, use `disallowedTools`"
        )
    return rules
