"""Parsing a bash command line into the simple commands that it runs."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

Words = tuple[str | None, ...]
"""One simple command. None is a word whose value is known only when it runs."""

# A line made only of these does nothing but run its commands, each as it is written.
_PLAIN_NODE_TYPES = (
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command"),
    *("command", "command_name", "command_substitution", "process_substitution", "comment"),
    *("word", "number", "string", "string_content", "raw_string", "concatenation"),
    *("simple_expansion", "variable_name", "special_variable_name"),
    *("redirected_statement", "file_redirect", "file_descriptor", "herestring_redirect"),
)
_COMMAND_NODE_TYPES = ("command", "declaration_command", "unset_command")
_LITERAL_NODE_TYPES = ("raw_string", "ansi_c_string")
_HARMLESS_REDIRECT = re.compile(r"\d*(?:[<>]&\s*(?:\d+|-)|(?:&?>>?|<)\s*/dev/null)")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_BETWEEN_WORDS = re.compile(rb"(?:\\\n)*[ \t](?:[ \t]|\\\n)*")

# The rest of the line must be simple enough to be sure that the body starts on the next.
_HEREDOC = re.compile(
    rb"""(?<![<\d])<<(?P<tabs>-?)[ \t]*(?:(?P<escaped>\\)|(?P<quote>['"]))?"""
    rb"""(?P<name>\w[\w-]*)(?(quote)(?P=quote))(?=[ \t\n;|&>])"""
    rb"""(?P<rest>(?:[^'"`\\(<{\[\n]|'[^'\\\n]*'|"[^"`\\({\[\n]*")*\n)"""
)
_MAX_HEREDOCS = 50
_BLOCK_ENDS = ("done", "fi", "esac", "}")
_MAX_REPAIRS = 20

remember_recent_lines = lru_cache(maxsize=4)
"""Caches a function of a line, as the policy, the tool and the receipt each examine the same one.

Callers share the result, so it must be immutable. Few are kept, as a line can be megabytes long.
"""


class ParsedCommandLine(Struct, frozen=True):
    """The commands found in a command line, and how far that list can be trusted."""

    commands: Sequence[Words] = ()
    """Every simple command, including those in pipes, substitutions, loops and functions."""
    unknown: Sequence[str] = ()
    """The source text of each word that is None in `commands`."""
    understood: bool = True
    """False if the line may run a command that is not listed."""
    plain: bool = True
    """False if the line does more than run them, such as redirect to a file or set a variable."""


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


@remember_recent_lines
def syntax_tree(line: str) -> tuple[bytes, "Node"]:
    """Parse a bash line. The source that comes with the tree has been rewritten for the grammar."""
    return _repair_misparses(*_strip_heredocs(line.encode(errors="replace") + b"\n"))


def command_words(command: "Node") -> Words:
    """The words of a `command` node."""
    return tuple(map(_literal_value, _word_nodes(command)))


@remember_recent_lines
def parse(line: str) -> ParsedCommandLine:
    """Find the simple commands in a bash line. A syntax error only clears `understood`."""
    source, root = syntax_tree(line)
    commands: list[Words] = []
    unknown: list[str] = []
    understood = not root.has_error
    # The grammar takes these characters for white space, where bash makes them part of a word.
    plain = not re.search(r"[\r\v\f]", line)
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type in _COMMAND_NODE_TYPES:
            nodes = _word_nodes(node)
            values = tuple(map(_literal_value, nodes))
            keyword = () if node.type == "command" else (node.children[0].type,)
            commands.append((*keyword, *values))
            unknown += [_text(n) for n, v in zip(nodes, values, strict=True) if v is None]
        if node.type not in _PLAIN_NODE_TYPES or (
            node.type == "file_redirect" and redirects_to_file(node)
        ):
            plain = False
        if _is_misparsed(node, source):
            understood = False
        pending += reversed(node.named_children)
    return ParsedCommandLine(commands, unknown, understood, plain)


def _strip_heredocs(source: bytes) -> tuple[bytes, "Node"]:
    """Remove the here-documents that are only text, and return the new source and its tree.

    The grammar fails on everyday ones, such as `<<'END' 2>&1 | tail`, but does find their start.
    """
    root, start = _parser().parse(source).root_node, 0
    for _ in range(_MAX_HEREDOCS):
        if not (found := _HEREDOC.search(source, start)):
            break
        start = found.start() + 2
        operator = root.descendant_for_byte_range(found.start(), start)
        indent = b"\t*" if found["tabs"] else b""
        end = re.compile(b"^%s%s(\\n|\\))" % (indent, found["name"]), re.M)
        last = end.search(source, found.end())
        if not (operator and operator.type in ("<<", "<<-") and last and last[1] == b"\n"):
            continue
        if b"<<" in source[source.rfind(b"\n", 0, start) + 1 : found.start()]:
            continue  # the next line starts an earlier document
        body = re.sub(rb"\\.", b"", source[found.end() : last.start()])
        if (
            found["quote"]
            or found["escaped"]
            or not re.search(rb"`|\$[(\[]|\$\{(?!\w+\})|\\\n", body)
        ):
            source = source[: found.start()] + b"</dev/null " + found["rest"] + source[last.end() :]
            root = _parser().parse(source).root_node
    return source, root


def _repair_misparses(source: bytes, root: "Node") -> tuple[bytes, "Node"]:
    """Rewrite common constructs that the grammar misparses, keeping the commands the same."""
    if root.has_error and b"<<<" in source:  # after another redirection
        source = source.replace(b"<<<", b"<  ")
        root = _parser().parse(source).root_node
    for _ in range(_MAX_REPAIRS):
        # After a long pipeline, the grammar takes the next line for more arguments.
        ends = (found.start() for found in re.finditer(rb"(?<!\\)\n(?=.)", source))
        if (end := next((end for end in ends if _inside_command(root, end)), None)) is None:
            break
        source = source[:end] + b";" + source[end:]
        root = _parser().parse(source).root_node
    return source, root


def _inside_command(root: "Node", offset: int) -> bool:
    node = root.descendant_for_byte_range(offset, offset + 1)
    return node is not None and node.type == "command"


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def redirects_to_file(redirect: "Node") -> bool:
    """Whether a `file_redirect` node names a file, and not a descriptor or /dev/null."""
    targets = redirect.children_by_field_name("destination")
    end = targets[0].end_byte if targets else redirect.end_byte
    written = (redirect.text or b"")[: end - redirect.start_byte].decode(errors="replace")
    return not _HARMLESS_REDIRECT.fullmatch(written)


def _is_misparsed(node: "Node", source: bytes) -> bool:
    """Whether this is one of the places where the grammar and bash disagree without an error."""
    children = node.children
    if node.type == "command_name" and _text(node) in _BLOCK_ENDS:
        return True  # after `!` or `time`, the grammar takes a block's keywords for programs
    if node.type in (*_COMMAND_NODE_TYPES, "file_redirect", "herestring_redirect"):
        # The grammar can run a command past a newline, and splits a word at a line continuation.
        gaps = [source[a.end_byte : b.start_byte] for a, b in pairwise(children)]
        return any(gap and not _BETWEEN_WORDS.fullmatch(gap) for gap in gaps)
    if node.type == "command_substitution" and _text(node).lstrip().startswith("`"):
        return bool(re.search(r"\\[`$\\]|`", _text(node).strip()[1:-1]))
    if node.type == "comment":  # a `#` that continues a word
        before = source[max(0, node.start_byte - 2) : node.start_byte]
        return not re.fullmatch(rb"|[^\\]?[ \t\n;&|(]", before)
    if node.type == "heredoc_redirect":
        text = _ESCAPE.sub("_", _text(node))
        bodies = [child for child in children if child.type == "heredoc_body"]
        seen = sum(part.type == "command_substitution" for b in bodies for part in b.children)
        shape = re.fullmatch(r"<<(\w+)(?: [^\n<&|]*)?\n[^`]*\n\1", text)
        return not shape or text.count("$(") != seen or text.count(f"\n{shape[1]}\n") > 0
    if node.type == "simple_expansion":
        # The grammar joins a lone `$` to the next word, even a line later.
        return bool(re.search(r"\$\s|\$\\\n", _text(node)))
    if children or node.type in _LITERAL_NODE_TYPES:
        return False
    # In text the grammar can miss a substitution, and take several words for one.
    bare = _ESCAPE.sub("_", _text(node))
    parent = node.parent
    if parent and parent.type == "concatenation":
        parent = parent.parent
    if node.type == "word" and parent and parent.type != "expansion":
        return bool(re.search(r"[` \t\n]|\$\(", bare))
    return "`" in bare or "$(" in bare


def _word_nodes(command: "Node") -> list["Node"]:
    if command.type != "command":
        return command.named_children
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    # The grammar files the words that follow a redirection under it, and it may hang that
    # redirection on a whole pipeline or list that ends in this command.
    last = command
    while (parent := last.parent) and parent.type in ("pipeline", "list", "negated_command"):
        if parent.end_byte != last.end_byte:
            break
        last = parent
    if parent and parent.type == "redirected_statement":
        for redirect in parent.children_by_field_name("redirect"):
            nodes += redirect.children_by_field_name("destination")[1:]
            nodes += redirect.children_by_field_name("argument")
    return nodes


def _literal_value(node: "Node") -> str | None:
    """A word's value without its quoting, or None if it depends on an expansion."""
    text = _text(node)
    if node.type in ("word", "number", "variable_name") and not node.named_children:
        expands = re.search(r"[*?\[{$`]|^~", _ESCAPE.sub("_", text))
        return None if expands else _ESCAPE.sub(r"\1", text)
    if node.type == "raw_string":
        return text[1:-1]
    if node.type == "string" and all(n.type == "string_content" for n in node.named_children):
        return re.sub(r'\\(?:([$`"\\])|\n)', r"\1", text[1:-1])
    if node.type in ("command_name", "concatenation"):
        pieces = [_literal_value(child) for child in node.children]
        return None if None in pieces else "".join(filter(None, pieces))
    return None
