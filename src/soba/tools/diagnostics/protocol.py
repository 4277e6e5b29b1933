"""The parts of the Language Server Protocol's messages that Soba reads and sends."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from msgspec import Meta, Struct

_Index = Annotated[int, Meta(ge=0)]

ERROR_SEVERITY = 1
FILE_CREATED, FILE_CHANGED, FILE_DELETED = 1, 2, 3
RETRYABLE_ERRORS = (-32800, -32801, -32802)
"""The codes of a request that the server dropped because its files changed meanwhile."""

TSSERVER_COMMAND = "typescript.tsserverRequest"
"""typescript-language-server's command that passes a request on to TypeScript's own server."""

CLIENT_CAPABILITIES = {
    "general": {"positionEncodings": ["utf-16"]},
    "textDocument": {
        "synchronization": {"didSave": True},
        "publishDiagnostics": {"versionSupport": True},
        "diagnostic": {},
    },
    "window": {"workDoneProgress": True},
    "workspace": {
        "configuration": True,
        "workspaceFolders": True,
        "didChangeWatchedFiles": {"dynamicRegistration": True},
    },
}

# Any other extension is its own language's id, as `.go` and `.java` are.
_EXTENSIONS_BY_LANGUAGE = {
    "python": "py pyi pyw",
    "typescript": "ts mts cts",
    "typescriptreact": "tsx",
    "javascript": "js mjs cjs",
    "javascriptreact": "jsx",
    "rust": "rs",
    "c": "h",
    "cpp": "cc cxx hh hpp hxx",
    "csharp": "cs",
    "elixir": "ex exs",
    "haskell": "hs",
    "kotlin": "kt kts",
    "markdown": "md",
    "ocaml": "ml mli",
    "ruby": "rb",
    "shellscript": "sh bash",
    "terraform": "tf",
    "yaml": "yml",
}


def language_id(path: Path) -> str:
    """The protocol's name for the language of a file."""
    extension = path.name.rpartition(".")[2].lower()
    known = (name for name, all_ in _EXTENSIONS_BY_LANGUAGE.items() if extension in all_.split())
    return next(known, extension)


def path_of(uri: str) -> Path:
    """The path in a `file:` URI. Servers differ in which characters they escape."""
    return Path(unquote(urlsplit(uri).path, errors="surrogateescape"))


class _Commands(Struct):
    commands: list[str] = []


class ServerCapabilities(Struct, rename="camel"):
    """What a server says that it can do."""

    diagnostic_provider: dict[str, Any] | bool | None = None
    execute_command_provider: _Commands | None = None
    text_document_sync: dict[str, Any] | int | None = None


class InitializeResult(Struct):
    """The result of `initialize`."""

    capabilities: ServerCapabilities


class Position(Struct):
    """A place in a document, from 0. `character` counts UTF-16 code units."""

    line: _Index
    character: _Index


class Range(Struct):
    """A span of a document, of which only the start is used."""

    start: Position


class Diagnostic(Struct):
    """An error, a warning or a hint. One with no severity counts as an error."""

    range: Range
    message: str
    severity: int | None = None
    code: int | str | None = None


class DiagnosticReport(Struct):
    """The result of `textDocument/diagnostic`."""

    items: list[Diagnostic]


class Publication(Struct):
    """The parameters of `textDocument/publishDiagnostics`."""

    uri: str
    diagnostics: list[Diagnostic]
    version: int | None = None


class Progress(Struct):
    """The parameters of `$/progress`."""

    token: int | str
    value: Any = None


class ConfigurationRequest(Struct):
    """The parameters of `workspace/configuration`."""

    items: list[Any]


class _TsserverLocation(Struct):
    line: Annotated[int, Meta(ge=1)]
    offset: Annotated[int, Meta(ge=1)]


class _TsserverDiagnostic(Struct):
    start: _TsserverLocation
    text: str
    category: str
    code: int | None = None


class TsserverResponse(Struct):
    """The result of `TSSERVER_COMMAND`, for a request for diagnostics."""

    body: list[_TsserverDiagnostic]

    def errors(self) -> list[Diagnostic]:
        """The errors, in the protocol's form."""
        return [
            Diagnostic(
                Range(Position(one.start.line - 1, one.start.offset - 1)),
                one.text,
                code=one.code and f"TS{one.code}",
            )
            for one in self.body
            if one.category == "error"
        ]
