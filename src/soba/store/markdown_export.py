"""A whole session as Markdown."""

import re
from collections.abc import Iterable, Iterator

from soba.core.messages import AssistantMessage, ToolMessage, UserMessage
from soba.store.log_entries import Checkpoint, Entry, RunBegan, RunEnded, SessionHeader


def to_markdown(entries: Iterable[Entry | None]) -> Iterator[str]:
    """One block at a time, so that a long session is never all in memory."""
    for entry in entries:
        match entry:
            case SessionHeader():
                yield f"# Session {entry.id}\n\nBegun {entry.created} in {_code(entry.workspace)}."
            case RunBegan():
                model = _code(f"{entry.runtime}/{entry.model}")
                yield f"## Run {entry.run_id}\n\n{entry.time}, {model}"
            case UserMessage():
                yield f"### {'User' if entry.author == 'user' else 'Soba'}\n\n{_fenced(entry.text)}"
            case AssistantMessage():
                if entry.text.strip():
                    yield f"### Model\n\n{_quoted(entry.text.strip())}"
                for call in entry.calls:
                    yield f"Call of {_code(call.name)}:\n\n{_fenced(call.arguments, 'json')}"
            case ToolMessage():
                kind = "Error from" if entry.is_error else "Result of"
                yield f"{kind} {_code(entry.name)}:\n\n{_fenced(entry.text)}"
            case Checkpoint():
                yield "*The history was compacted here.*"
            case RunEnded(result=result):
                changed = ", ".join(map(_code, result.changed)) or "nothing"
                yield f"*Ended as {result.status}.* Changed: {changed}."
            case None:
                yield "*A line of the log cannot be read.*"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str, language: str = "") -> str:
    fence = _ticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _code(text: str) -> str:
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{' '.join(text.splitlines())}{space}{ticks}"


def _quoted(text: str) -> str:
    """The model's own Markdown, in a quotation that ends any block which it leaves open.

    Outside code, its HTML and its images stay text: a viewer would run the one and fetch the other.
    """
    parts = re.split(r"(?ms)(^```[\w+-]*\n.*?^```$|(?<![`\\])`[^`\n]+`(?!`))", text)
    parts[::2] = [part.replace("<", "&lt;").replace("![", "!\\[") for part in parts[::2]]
    return "\n".join(f"> {line}".rstrip() for line in "".join(parts).splitlines())
