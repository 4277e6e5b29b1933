"""Parsing a skill's or a command's Markdown file. The two have the same fields."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from soba.config.setting_types import BOOLEAN_WORDS
from soba.core.errors import ToolError
from soba.core.text import replace_surrogates, strip_control_characters
from soba.session.front_matter import parse_fields, split_front_matter, split_list
from soba.session.tool_rules import ToolRule, parse_rule, validate_globs

_MAX_DESCRIPTION_LENGTH = 1024
_BOOLEANS = BOOLEAN_WORDS | {"y": True, "n": False}
_SYNONYMS = {
    "user-invokable": "user-invocable",
    "hide-from-slash-command-tool": "disable-model-invocation",
}
# No other meaning is likely for these names, wherever they stand.
_RESTRICTIONS = ("disable-model-invocation", "user-invocable", "disallowed-tools")
_LINE_KEY = re.compile(r"^[ \t-]*([A-Za-z][\w-]*)[ \t]*[:=]", re.MULTILINE)
_GUARDING_HOOKS = re.compile(r"PreToolUse|PermissionRequest", re.IGNORECASE)
_READ_ONLY_AGENTS = ("explore", "plan")
_IGNORED_FIELDS = ("allowed-tools", "model", "effort", "context", "hooks")


class PromptFile(Struct, frozen=True, kw_only=True):
    """The text of a skill or a command, and what its front matter says of it."""

    body: str
    description: str
    argument_hint: str = ""
    argument_names: tuple[str, ...] = ()
    for_model: bool = True
    """Whether the model may choose it by itself."""
    for_user: bool = True
    """Whether the user may type it as a command."""
    paths: tuple[str, ...] = ()
    """If there are any, the model may choose it only for work on files that match one."""
    rules: tuple[ToolRule, ...] = ()
    """The calls that are refused while it is in use."""
    ignored: tuple[str, ...] = ()
    """The fields that it has, and that have no effect in Soba."""


@functools.lru_cache(maxsize=1024)  # the files are listed again as the user types
def parse_prompt_file(text: str, codex_settings: str = "") -> PromptFile:
    """Parse a file, and for a skill its `agents/openai.yaml`.

    Raises ToolError if it is turned off, or has a restriction that cannot be read or honoured.
    """
    written, body = split_front_matter(text)
    fields = {field_name(key): value for key, value in written.items()}
    if isinstance(metadata := fields.get("metadata"), dict):
        fields = {field_name(k): v for k, v in metadata.items() if k in _RESTRICTIONS} | fields
    _require_all_read(text.removesuffix(body) or "\n".join(body.split("\n")[:20]), fields)
    if not boolean_field(fields, "enabled", True) or boolean_field(fields, "disabled", False):
        raise ToolError("Its front matter turns it off.")
    if _GUARDING_HOOKS.search(text.removesuffix(body)) and fields.get("hooks"):
        raise ToolError("Its `hooks` guard tool calls, and Soba runs only the `hooks` setting.")
    if not (body := body.strip("\n").rstrip()) and not field_text(fields.get("description")):
        raise ToolError("It is empty.")

    with reading_field("disallowed-tools"):
        entries = split_list(fields.get("disallowed-tools", ""), ", \n")
        rules = tuple(map(parse_rule, [*entries, *_tools_that_agent_lacks(fields)]))
    with reading_field("paths"):
        validate_globs(paths := split_list(fields.get("paths", "")))
    with reading_field("arguments"):
        # Other tools describe each argument with a mapping.
        given = fields.get("arguments", "")
        given = given if isinstance(given, list) else [given]
        names = split_list(
            [field_text(a.get("name") if isinstance(a, dict) else a) for a in given], ", "
        )

    description = field_text(fields.get("description")) or field_text(
        body.strip().partition("\n")[0]
    )
    description = f"{description.lstrip('# ')} {field_text(fields.get('when-to-use'))}".strip()
    codex_allows = _codex_allows_model(codex_settings)
    return PromptFile(
        body=body or description,
        description=description[:_MAX_DESCRIPTION_LENGTH],
        argument_hint=field_text(fields.get("argument-hint")) or " ".join(f"[{n}]" for n in names),
        argument_names=tuple(names),
        for_model=not boolean_field(fields, "disable-model-invocation", False) and codex_allows,
        for_user=boolean_field(fields, "user-invocable", True),
        paths=tuple(paths),
        rules=rules,
        ignored=tuple(name for name in _IGNORED_FIELDS if fields.get(name)),
    )


def field_name(key: str) -> str:
    """Spell `disallowedTools` and `Disallowed_Tools` as `disallowed-tools`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[_ ]", "-", key).lower()
    return _SYNONYMS.get(name, name)


def _require_all_read(head: str, fields: dict[str, Any]) -> None:
    """Raise ToolError if the top of a file has a restriction that is not among its `fields`."""
    keys = list(map(field_name, _LINE_KEY.findall(head)))
    if not fields and re.match(r"\s*---\s*\n[\w-]+:", head):
        raise ToolError("Its front matter has no closing --- line.")
    for key in keys:
        if key in (_RESTRICTIONS if fields else (*_RESTRICTIONS, "paths")) and key not in fields:
            raise ToolError(
                f"Its `{key}` cannot be read. Write `{key}: …` at the start of a line, "
                "between --- lines at the top of the file."
            )


@contextmanager
def reading_field(field: str) -> Iterator[None]:
    """Turn a ValueError, which has the rest of a sentence, into a ToolError about `field`."""
    try:
        yield
    except ValueError as error:
        raise ToolError(f"Its `{field}` {error}.") from None


def boolean_field(fields: dict[str, Any], name: str, default: bool) -> bool:
    """A field that is true or false. Raises ToolError for any other value."""
    if (value := fields.get(name, "")) == "":
        return default
    if (word := field_text(value).lower().rstrip(",;")) not in _BOOLEANS:
        raise ToolError(f"Its `{name}` must be true or false.")
    return _BOOLEANS[word]


def field_text(value: Any) -> str:
    """A field as one line of text. A list is joined, and a mapping counts as nothing."""
    parts = value if isinstance(value, list) else [value]
    text = " ".join(part for part in parts if isinstance(part, str))
    return " ".join(strip_control_characters(replace_surrogates(text)).split())


def _tools_that_agent_lacks(fields: dict[str, Any]) -> tuple[str, ...]:
    """Soba runs a forked skill in the conversation, so its subagent's limits become rules."""
    agent = field_text(fields.get("agent"))
    if field_text(fields.get("context")).lower() != "fork" or agent.lower() in (
        "",
        "general-purpose",
    ):
        return ()
    if agent.lower() not in _READ_ONLY_AGENTS:
        raise ToolError(f"It must run as the subagent `{agent}`, whose limits Soba does not know.")
    return ("Edit", "Write", "NotebookEdit")


def _codex_allows_model(settings: str) -> bool:
    """Apply the `policy` in a skill's `agents/openai.yaml`: whether the model may choose it."""
    if not settings:
        return True
    fields, implicit = parse_fields(settings), "allow_implicit_invocation"
    policy = fields.get("policy") or {}
    is_readable = isinstance(policy, dict) and policy.keys() <= {implicit, "products"}
    if not is_readable or (implicit in _LINE_KEY.findall(settings) and implicit not in policy):
        raise ToolError(
            f"The `policy` in its agents/openai.yaml must hold only `{implicit}` and `products`."
        )
    with reading_field("products"):
        products = split_list(policy.get("products", ""))
    if products and "codex" not in map(str.lower, products):
        raise ToolError(f"Its agents/openai.yaml limits it to {', '.join(products)}.")
    return boolean_field(policy, implicit, True)
