"""Finding the `@path` imports in an instruction file, which have Claude Code's syntax."""

import os
import re
from collections.abc import Callable, Iterator
from unicodedata import normalize

MAX_IMPORT_DEPTH = 4
"""How many imports can lie between a file and the instruction file that Soba found by its name."""

_MENTION = re.compile(r"(?<!\S)[*_\[>]*+@((?:\\ |[^\s`<\]\0])++)")
_TRAILING_PUNCTUATION = ".,;:!?)*_\"'\u3002\uff0c"
_DOCUMENT_SUFFIXES = (".md", ".markdown", ".mdx", ".mdc", ".rst", ".txt")
_MAX_PATH_LENGTH = 1024
_MAY_START_CODE = ("`", "~~~", "<", "    ", "\t")


def find_imports(text: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """List the paths that `text` imports outside code and HTML, each once, in order.

    A mention such as `@alice` has the same syntax, so `is_wanted` chooses among them. The Markdown
    parser, which is slow to load, is used only if it has chosen any.
    """
    wanted = dict.fromkeys(filter(is_wanted, dict.fromkeys(_mentions(text))))
    if not wanted or not any(mark in text for mark in _MAY_START_CODE):
        return list(wanted)
    return [path for path in dict.fromkeys(_mentions(_prose(text))) if path in wanted]


def file_names(mention: str) -> list[str]:
    """List the names that an import's file may have, as `é` can be one code point or two."""
    forms = dict.fromkeys([mention, normalize("NFC", mention), normalize("NFD", mention)])
    return [os.fsdecode(form.encode(errors="replace")) for form in forms]


def has_only_imports(text: str) -> bool:
    """Whether `text` says nothing apart from its `@path` mentions."""
    return not _MENTION.sub("", text).strip()


def is_document(path: str) -> bool:
    """Whether a path has the extension of Markdown or of plain text."""
    return path.lower().endswith(_DOCUMENT_SUFFIXES)


def is_clearly_a_path(mention: str) -> bool:
    """Whether a mention cannot be a person, a decorator, a package or an alias like `@/lib`."""
    return mention.startswith(("./", "../", "~/")) or is_document(mention)


def _mentions(text: str) -> Iterator[str]:
    for found in _MENTION.finditer(text):
        path = found[1].partition("#")[0].rstrip(_TRAILING_PUNCTUATION)
        if 0 < len(path) <= _MAX_PATH_LENGTH:
            yield path.replace("\\ ", " ")


def _prose(text: str) -> str:
    """`text` without its code blocks, code spans and HTML."""
    from markdown_it import MarkdownIt

    # With no rule for emphasis or links, a name such as `__init__.py` stays in one piece.
    rules = ["blockquote", "code", "fence", "heading", "hr", "html_block", "lheading", "list"]
    parser = MarkdownIt("zero", {"html": True}).enable([*rules, "backticks", "html_inline"])
    return "\n".join(
        "".join(part.content if part.type == "text" else "`" for part in block.children)
        for block in parser.parse(text)
        if block.children
    )
