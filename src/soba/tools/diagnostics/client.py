"""A language client: it shows a server the text of files, and gets their errors."""

import asyncio
import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from soba.tools.diagnostics import protocol
from soba.tools.diagnostics.change import Problem
from soba.tools.diagnostics.comparison import CheckedText, split_lines
from soba.tools.diagnostics.connection import Connection, RequestFailed
from soba.tools.diagnostics.protocol import Diagnostic

_QUIET_SECONDS = 0.15
"""A server may push a file's errors in stages, so they count once this has passed with no more."""

_POLL_SECONDS = 0.02

_ACKNOWLEDGED = (
    "client/registerCapability",
    "client/unregisterCapability",
    "window/showMessageRequest",
    "window/workDoneProgress/create",
    "workspace/diagnostic/refresh",
)


class _Document(Struct):
    text: str
    version: int
    published: list[Diagnostic] | None = None
    """What the server has pushed for this version, if anything."""


class LanguageClient:
    """The state of the conversation with one running server."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, folders: Sequence[Path]
    ) -> None:
        self.connection = Connection(reader, writer, self._handle)
        self._folders = [{"uri": folder.as_uri(), "name": folder.name} for folder in folders]
        self._method: Literal["pull", "tsserver", "push"] = "push"
        self._wants_saves = False
        self._documents: dict[Path, _Document] = {}
        self._versions = itertools.count(1)
        self._work_in_progress: set[int | str] = set()
        self._last_activity = 0.0

    @property
    def pushes(self) -> bool:
        """Whether the server cannot be asked for errors, and sends them when it likes."""
        return self._method == "push"

    async def initialize(self) -> None:
        """Do the handshake, and choose how to get errors from this server."""
        params = {
            "processId": None,  # the sandbox hides Soba's process, which would look like its end
            "clientInfo": {"name": "soba"},
            "rootUri": self._folders[0]["uri"],
            "workspaceFolders": self._folders,
            "capabilities": protocol.CLIENT_CAPABILITIES,
        }
        result = await self.connection.request("initialize", params, protocol.InitializeResult)
        offered = result.capabilities
        commands, sync = offered.execute_command_provider, offered.text_document_sync
        if offered.diagnostic_provider not in (None, False):
            self._method = "pull"
        elif commands and protocol.TSSERVER_COMMAND in commands.commands:
            # That server pushes in stages, with no version, and not at all if a file stays clean.
            self._method = "tsserver"
        self._wants_saves = isinstance(sync, dict) and sync.get("save") not in (None, False)
        self.connection.notify("initialized", {})
        self.connection.notify("workspace/didChangeConfiguration", {"settings": {}})

    def show(self, path: Path, text: str, *, saved: bool = False) -> None:
        """Make `text` the server's version of a file, whatever is on disk."""
        document = self._documents.get(path)
        if document and document.text == text:
            return
        self._documents[path] = _Document(text, version := next(self._versions))
        self._last_activity = time.monotonic()
        named = {"uri": path.as_uri(), "version": version}
        if document:
            change = {"textDocument": named, "contentChanges": [{"text": text}]}
            self.connection.notify("textDocument/didChange", change)
        else:
            opened = named | {"languageId": protocol.language_id(path), "text": text}
            self.connection.notify("textDocument/didOpen", {"textDocument": opened})
        if saved and self.pushes and self._wants_saves:
            self.connection.notify("textDocument/didSave", _identify(path) | {"text": text})

    def keep_open(self, paths: Collection[Path]) -> None:
        """Close every other file, which the server then reads from disk."""
        for path in [path for path in self._documents if path not in paths]:
            del self._documents[path]
            self.connection.notify("textDocument/didClose", _identify(path))

    def open_files(self) -> list[Path]:
        """The files whose text the server has from `show`."""
        return list(self._documents)

    def announce(self, events: Mapping[Path, int]) -> None:
        """Tell the server which files were created, changed or deleted on disk."""
        if events:
            self._last_activity = time.monotonic()
            changes = [{"uri": path.as_uri(), "type": kind} for path, kind in events.items()]
            self.connection.notify("workspace/didChangeWatchedFiles", {"changes": changes})

    async def wait_until_idle(self) -> None:
        """Wait for the work that the server has reported, such as loading the project."""
        while self._work_in_progress:
            await self._pause()

    async def check(self, path: Path) -> CheckedText:
        """Get the errors in a file that was shown. It waits for as long as the server takes."""
        document = self._documents[path]
        diagnostics = await (self._pushed(document) if self.pushes else self._request(path))
        return CheckedText(document.text, _errors(diagnostics, document.text))

    async def _pushed(self, document: _Document) -> list[Diagnostic]:
        while (
            document.published is None
            or self._work_in_progress
            or time.monotonic() - self._last_activity < _QUIET_SECONDS
        ):
            await self._pause()
        self.connection.require_open()
        return document.published

    async def _request(self, path: Path) -> list[Diagnostic]:
        while True:
            try:
                if self._method == "tsserver":
                    return await self._ask_tsserver(path)
                report = await self.connection.request(
                    "textDocument/diagnostic", _identify(path), protocol.DiagnosticReport
                )
                return report.items
            except RequestFailed as error:
                if error.code not in protocol.RETRYABLE_ERRORS:
                    raise
            await self._pause()

    async def _ask_tsserver(self, path: Path) -> list[Diagnostic]:
        errors = []
        for name in ("syntacticDiagnosticsSync", "semanticDiagnosticsSync"):
            arguments = [name, {"file": path.as_uri()}]
            params = {"command": protocol.TSSERVER_COMMAND, "arguments": arguments}
            response = await self.connection.request(
                "workspace/executeCommand", params, protocol.TsserverResponse
            )
            errors += response.errors()
        return errors

    async def _pause(self) -> None:
        self.connection.require_open()
        await asyncio.sleep(_POLL_SECONDS)

    def _handle(self, method: str, params: Raw) -> object:
        match method:
            case "textDocument/publishDiagnostics":
                if self.pushes:
                    self._record(msgspec.json.decode(params, type=protocol.Publication))
            case "$/progress":
                progress = msgspec.json.decode(params, type=protocol.Progress)
                kind = progress.value.get("kind") if isinstance(progress.value, dict) else None
                if kind == "begin" and len(self._work_in_progress) < 1000:
                    self._work_in_progress.add(progress.token)
                elif kind == "end":
                    self._work_in_progress.discard(progress.token)
                    self._last_activity = time.monotonic()
            case "workspace/configuration":
                request = msgspec.json.decode(params, type=protocol.ConfigurationRequest)
                return [None] * len(request.items)
            case "workspace/workspaceFolders":
                return self._folders
            case "workspace/applyEdit":
                return {"applied": False}
            case _ if method not in _ACKNOWLEDGED:
                raise LookupError(method)
        return None

    def _record(self, publication: protocol.Publication) -> None:
        document = self._documents.get(protocol.path_of(publication.uri))
        if document and publication.version in (None, document.version):
            if document.published != publication.diagnostics:
                self._last_activity = time.monotonic()
            document.published = publication.diagnostics


def _identify(path: Path) -> dict[str, object]:
    return {"textDocument": {"uri": path.as_uri()}}


def _errors(diagnostics: Sequence[Diagnostic], text: str) -> list[Problem]:
    errors = [one for one in diagnostics if one.severity in (None, protocol.ERROR_SEVERITY)]
    lines = split_lines(text) if errors else []
    problems = []
    for error in errors:
        index, units = min(error.range.start.line, len(lines) - 1), error.range.start.character
        start = lines[index][:units]
        if not start.isascii():
            start = start.encode("utf-16-le")[: 2 * units].decode("utf-16-le", errors="ignore")
        message = error.message.strip().partition("\n\n")[0]  # what follows is advice
        code = "" if error.code is None else str(error.code)
        problems.append(Problem(index + 1, len(start) + 1, message, code))
    return problems
