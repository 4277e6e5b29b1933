"""The shape of a bash command line: the roles of its commands, and the pipelines that end it."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.policy.git_commands import without_git_options
from soba.policy.shell_parser import (
    Words,
    command_words,
    parse,
    redirects_to_file,
    remember_recent_lines,
    syntax_tree,
)

if TYPE_CHECKING:
    from tree_sitter import Node

Pipeline = tuple[Words, ...]
"""The words of each stage, without wrappers. A stage that is not a simple command has `(None,)`."""

_WRAPPERS = ("command", "env", "nice", "nohup", "stdbuf", "sudo", "time", "timeout", "xargs")
_WRAPPER_ARGUMENT = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?")
_CHAIN_NODE_TYPES = ("list", "pipeline", "negated_command", "redirected_statement")
_BRANCH_NODE_TYPES = ("elif_clause", "else_clause", "case_item")
_MAX_DEPTH = 20
_UNKNOWN_PIPELINE: Pipeline = ((None,), (None,))


class SimpleCommand(Struct, frozen=True):
    """One of a line's simple commands, and how the line uses it."""

    words: Words
    """Without wrappers such as `timeout 60`, the program's folder, or git's global options."""
    in_background: bool
    redirected: bool
    """Whether it has a redirection to or from a file."""
    decides_exit_code: bool
    """Whether it is in the last statement, with no `||` after it and no condition around it."""


class LineEnding(Struct, frozen=True):
    """The pipelines of two or more stages that can be the last thing that a line runs."""

    pipelines: tuple[Pipeline, ...] = ()
    """Those whose exit codes are in PIPESTATUS at the end of the line, or of its last subshell."""
    nested: tuple[Pipeline, ...] = ()
    """The rest: those in a loop, a condition, another subshell or another shell."""
    subshell_end: int | None = None
    """If the line ends in a subshell, the offset of its `)` in the line's UTF-8."""


def simple_commands(line: str) -> list[SimpleCommand]:
    """List a line's simple commands in the order in which they are written. `[` counts as one."""
    _, root = syntax_tree(line)
    deciding = _deciding_nodes(root)
    commands, pending = [], [(root, False)]
    while pending:
        node, in_background = pending.pop()
        if node.type in ("command", "test_command"):
            words = _stage_words(node)
            commands.append(
                SimpleCommand(words, in_background, _is_redirected(node), node.id in deciding)
            )
        detached = False
        for child in reversed(node.children):
            if child.is_named:
                pending.append((child, in_background or detached))
            detached = child.type == "&"
    return commands


def all_pipelines(line: str) -> list[Pipeline]:
    """List a line's pipelines of two or more stages, apart from those in a substitution."""
    found, pending = [], [syntax_tree(line)[1]]
    while pending:
        node = pending.pop()
        if node.type in _CHAIN_NODE_TYPES:
            tokens = _flatten(node)
            for part in _split(tokens, "&&", "||"):
                if len(stages := [token for token in part if token.is_named]) > 1:
                    found.append(tuple(map(_stage_words, stages)))
            pending += tokens
        elif not node.type.endswith("_substitution"):
            pending += node.named_children
    return found


@remember_recent_lines
def line_ending(line: str) -> LineEnding:
    """Find the pipelines whose last stage can give a line its exit code of 0.

    A pipeline that is negated, or left in the background, is not among them.
    """
    if "|" not in line:
        return LineEnding()
    source, root = syntax_tree(line)
    if root.has_error:  # nothing is known, so assume the worst
        return LineEnding(nested=(_UNKNOWN_PIPELINE,) if "|" in line.replace("||", "") else ())
    original = line.encode(errors="replace") + b"\n"
    block, subshell_end = root, None
    while subshell := _final_subshell(block):
        # The parser may have rewritten the source, so an offset holds only if counted from the end.
        rest = source[subshell.end_byte - 1 :]
        if not original.endswith(rest):
            break
        block, subshell_end = subshell, len(original) - len(rest)
    pipelines: list[Pipeline] = []
    nested: list[Pipeline] = []
    _collect(block, pipelines, nested, _MAX_DEPTH)
    if not parse(line).understood:
        return LineEnding(nested=(*all_pipelines(line), *nested))
    return LineEnding(tuple(pipelines), tuple(nested), subshell_end)


def _collect(block: "Node", found: list[Pipeline], nested: list[Pipeline], depth: int) -> None:
    """Add the pipelines that can end `block` to `found`, and those deeper inside it to `nested`."""
    if not depth:
        nested.append(_UNKNOWN_PIPELINE)
        return
    for stages in _final_stages(block):
        node, words = stages[0], _stage_words(stages[0])
        if len(stages) > 1:
            found.append(tuple(map(_stage_words, stages)))
        elif node.type == "compound_statement":
            _collect(node, found, nested, depth - 1)
        elif script := _shell_script(words):
            _collect(syntax_tree(script)[1], nested, nested, depth - 1)
        elif node.type not in ("command", "test_command", "function_definition"):
            branches = [child for child in node.children if child.type in _BRANCH_NODE_TYPES]
            for inner in (node, *branches):
                _collect(inner, nested, nested, depth - 1)


def _final_stages(block: "Node") -> Iterator[list["Node"]]:
    """Yield the stages of each pipeline, however short, that ends `block` if it succeeds."""
    if last := _last_statement(block):
        for alternative in _split(_flatten(last), "||"):
            tokens = _split(alternative, "&&")[-1]
            if tokens and tokens[0].type != "!":
                yield [token for token in tokens if token.is_named]


def _deciding_nodes(root: "Node") -> set[int]:
    """The ids of the nodes after the last `||` of the last statement, and so on in its groups."""
    found, blocks = set(), [root]
    while blocks:
        if last := _last_statement(blocks.pop()):
            nodes = _split(_flatten(last), "||")[-1]
            found |= {node.id for node in nodes}
            blocks += (node for node in nodes if node.type in ("subshell", "compound_statement"))
    return found


def _final_subshell(block: "Node") -> "Node | None":
    match list(_final_stages(block)):
        case [[node]] if node.type == "subshell":
            return node
    return None


def _last_statement(block: "Node") -> "Node | None":
    """The last statement in `block`, or None if it is run in the background."""
    for child in reversed(block.children):
        if child.type == "&":
            break
        if child.is_named and child.type not in ("comment", *_BRANCH_NODE_TYPES):
            return child
    return None


def _flatten(statement: "Node") -> list["Node"]:
    """List a statement's commands and operators in order.

    The grammar's own nesting cannot be used: it reads `a && b 2>&1 | c` as `(a && b) | c`.
    """
    tokens, pending = [], [statement]
    while pending:
        node = pending.pop()
        if node.type in _CHAIN_NODE_TYPES:
            pending += reversed(node.children)
        elif node.type == "heredoc_redirect":  # it holds the rest of its first line
            rest = [child for child in node.children if child.type in ("pipeline", "&&", "||")]
            pending += reversed(rest + node.children_by_field_name("right"))
        elif not node.type.endswith(("_redirect", "comment")):
            tokens.append(node)
    return tokens


def _split(tokens: list["Node"], *operators: str) -> list[list["Node"]]:
    parts: list[list[Node]] = [[]]
    for token in tokens:
        if token.type in operators:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _stage_words(node: "Node") -> Words:
    if node.type != "command":
        return ("test",) if node.type == "test_command" else (None,)
    words = command_words(node) or (None,)
    while True:
        program = words[0] and words[0].rpartition("/")[2]
        start = 1
        while start < len(words) and _WRAPPER_ARGUMENT.fullmatch(words[start] or ""):
            start += 1
        if program not in _WRAPPERS or start == len(words) or words[:2] == ("command", "-v"):
            return without_git_options((program, *words[1:]))
        words = words[start:]


def _shell_script(words: Words) -> str | None:
    match words:
        case ("sh" | "bash" | "zsh", "-c" | "-lc" | "-ec", script, *_) | ("eval", script):
            return script
    return None


def _is_redirected(command: "Node") -> bool:
    # The grammar may hang a redirection on a whole pipeline or list that ends in this command.
    node, redirects = command, command.children_by_field_name("redirect")
    while (parent := node.parent) and parent.type in _CHAIN_NODE_TYPES:
        if parent.type == "redirected_statement":
            redirects += parent.children_by_field_name("redirect")
        if parent.end_byte != command.end_byte:
            break
        node = parent
    return any(one.type == "file_redirect" and redirects_to_file(one) for one in redirects)
