"""Reading Codex's `.rules` files. They are Starlark programs, which are parsed and never run."""

import ast
import itertools
import math
import shlex
import warnings
from typing import Any

from soba.config_import.command_rules import add_prefix
from soba.config_import.findings import (
    MAX_ENTRIES,
    MAX_RULE_LENGTH,
    MAX_WORKSPACE_BYTES,
    Findings,
    Origin,
    UncopiedCommandRule,
)
from soba.config_import.source_files import SourceFiles, decode_text
from soba.core.errors import ConfigError

_EFFECTS = {"allow": "allow", "prompt": "ask", "forbidden": "deny"}
_MAX_FILES = 50
_MAX_WORDS = 100
_NOT_PLAIN = "Soba reads only calls of `prefix_rule` whose pattern and decision are plain values."


def read_rules(findings: Findings, files: SourceFiles, folder: Origin) -> None:
    """Add the rules of each file in a `rules` folder."""
    names = [name for name in files.names(folder) if name.endswith(".rules")]
    if len(names) > _MAX_FILES:
        findings.fail(folder, "", f"It has over {_MAX_FILES} files of rules, the limit.")
        return
    count = size = 0
    for name in names:
        origin = Origin(folder.path / name, folder.folder, folder.is_repository)
        rules = _rules_in(findings, origin, files.parse(origin, _parse) or [])
        count += len(rules)
        size += sum(len(word) + 1 for _, words in rules for word in words)
        if folder.is_repository and size > MAX_WORKSPACE_BYTES:  # a constant can be used often
            findings.fail(origin, "", f"One folder can import {MAX_WORKSPACE_BYTES >> 10} KiB.")
        elif count > MAX_ENTRIES:
            findings.fail(origin, "", f"It takes the folder over {MAX_ENTRIES:,} rules, the limit.")
        else:
            for effect, words in rules:
                add_prefix(findings, origin, effect, shlex.join(words), words)
        if (origin.path, "") in findings.faults:  # any of its rules could narrow another file's
            findings.command_limits.append(UncopiedCommandRule(origin, name, ""))


def _parse(data: bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python lacks
            return ast.parse(decode_text(data)).body
    except SyntaxError as error:
        raise ConfigError(f"Line {error.lineno} is not valid: {error.msg}.") from None


def _rules_in(
    findings: Findings, origin: Origin, statements: list[ast.stmt]
) -> list[tuple[str, tuple[str, ...]]]:
    """List each rule's effect and words, stopping once there are too many."""
    rules: list[tuple[str, tuple[str, ...]]] = []
    constants: dict[str, Any] = {}
    for statement in findings.array(origin, "", statements):
        what, may_restrict = f"line {statement.lineno}", True
        try:
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule")) as call):
                    arguments = _arguments(call, ("pattern", "decision"), constants)
                    may_restrict = arguments.get("decision", "allow") != "allow"
                    rules += _prefix_rules(arguments)
                case ast.Expr(ast.Call(ast.Name("network_rule")) as call):
                    is_allow = _arguments(call, (), constants).get("decision") == "allow"
                    reason = "An import does not change `network.allow`."
                    findings.omit(origin, f"{what}: network_rule", reason, restriction=not is_allow)
                case ast.Expr(ast.Call(ast.Name("host_executable"))):
                    findings.omit(origin, f"{what}: host_executable", "Soba has no such rule.")
                case ast.Assign([ast.Name(name)], value):
                    constants.pop(name, None)
                    constants[name] = _value(value, constants)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    constants.clear()  # it may have changed any of them
                    raise ConfigError(_NOT_PLAIN)
        except ConfigError as error:
            findings.omit(origin, what, str(error), restriction=may_restrict)
            if may_restrict:
                limit = UncopiedCommandRule(origin, f"{origin.path.name}, {what}", "")
                findings.command_limits.append(limit)
        if len(rules) > MAX_ENTRIES:
            break
    return rules


def _prefix_rules(arguments: dict[str, Any]) -> list[tuple[str, tuple[str, ...]]]:
    """Expand a pattern's alternatives into one rule for each. Raises ConfigError."""
    pattern, decision = arguments.get("pattern"), arguments.get("decision", "allow")
    if not (isinstance(decision, str) and decision in _EFFECTS):
        raise ConfigError("Its decision must be allow, prompt or forbidden.")
    if not (isinstance(pattern, list) and 0 < len(pattern) <= _MAX_WORDS):
        raise ConfigError(f"Its pattern must be a list of 1 to {_MAX_WORDS} items.")
    choices = [[one] if isinstance(one, str) else one for one in pattern]
    count = math.prod(map(len, choices))
    if not (count and all(isinstance(word, str) for one in choices for word in one)):
        raise ConfigError("Each item of its pattern must be a word, or a list of words.")
    if count * sum(max(map(len, one)) + 1 for one in choices) > MAX_RULE_LENGTH:
        raise ConfigError(f"Its commands have over {MAX_RULE_LENGTH:,} characters, the limit.")
    return [(_EFFECTS[decision], words) for words in itertools.product(*choices)]


def _arguments(call: ast.Call, order: tuple[str, ...], constants: dict[str, Any]) -> dict[str, Any]:
    """The values of a call's `pattern` and `decision`. `order` names its positional arguments."""
    if any(keyword.arg is None for keyword in call.keywords):
        raise ConfigError(_NOT_PLAIN)
    given = dict(zip(order, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
    return {key: _value(given[key], constants) for key in ("pattern", "decision") if key in given}


def _value(node: ast.expr, constants: dict[str, Any]) -> Any:
    """Evaluate text, a list of values, or the name of one. Raises ConfigError."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.List(items):
            return [_value(item, constants) for item in items]
        case ast.Name(name) if name in constants:
            return constants[name]
    raise ConfigError(_NOT_PLAIN)
