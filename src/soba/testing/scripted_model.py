"""`ScriptedModel`, which serves an app's runs from a script."""

import atexit
import contextlib
import hashlib
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from soba.config.home import add_scratch_home
from soba.config.loader import Config, StrPath, load, require_folder
from soba.core.hub_protocol import RunRequest
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.core.protocols import ToolProtocol
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.session.stand_in import StandIn, install, uninstall
from soba.system.files import resolve_path
from soba.testing.hub_session import ScriptedHubSession, options_for
from soba.testing.requests import Request
from soba.testing.runtime import ScriptedRuntime
from soba.testing.script import Script


class ScriptedModel(StandIn):
    """A model that gives scripted replies, one for each request, with no server.

    In a `with` block it serves every run of this process, even one that names a hub. It can also
    be passed as `model=`. Tools, files and validation are the real ones.

    Args:
        replies: Each is a text, a `ToolCall` or a list of them, a typed answer, a `Failure`,
            a `SobaError` to raise in place of starting a run, or a function that gets the
            `Request` and returns one of those.
        folder: The folder in which a hub's runs work. By default each user has a temporary one.
    """

    def __init__(self, *replies: Any, folder: StrPath | None = None) -> None:
        self._script = Script()
        self._script.add(replies)
        self._folder = None if folder is None else require_folder(folder, "The folder")
        self._scratch: Path | None = None
        self._lock = threading.Lock()

    @property
    def requests(self) -> list[Request]:
        """The requests so far, in order."""
        return self._script.requests[:]

    @property
    def remaining(self) -> int:
        """The number of replies that have not been played."""
        return self._script.remaining

    def add(self, *replies: Any) -> None:
        """Append replies to the script."""
        self._script.add(replies)

    def __enter__(self) -> Self:
        install(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Fail the test if the script ran out or raised, even if the app handled the failure."""
        uninstall(self)
        faults, self._script.faults = self._script.faults, []
        if faults and (error is None or isinstance(error, Exception)):
            raise faults[0]

    def _load_config(
        self, workspace: StrPath, config_path: StrPath | None, overrides: Mapping[str, Any]
    ) -> Config:
        home = self._scratch_folder("home")
        config = load(workspace, config_path, overrides, scratch_home=home)
        return replace(config, settings=replace(config.settings, session_dir=None))

    @contextlib.asynccontextmanager
    async def _open_local(
        self, config: Config, options: SessionOptions
    ) -> AsyncIterator[LocalSession]:
        self._script.raise_if_refused()
        async with open_local(config, self._with_runtime(config, options, None)) as session:
            yield session

    @contextlib.asynccontextmanager
    async def _open_remote(
        self, request: RunRequest, tools: Sequence[ToolProtocol]
    ) -> AsyncIterator[ScriptedHubSession]:
        # A user's name may be anything, such as `..`.
        user = hashlib.sha256(request.user.encode()).hexdigest()[:16]
        home = self._scratch_folder("home")
        # As on a machine, nothing in the folder is a setting, and a session is its user's alone.
        config = load(
            self._scratch_folder("empty"),
            overrides={"sessionDir": home / "users" / user},
            scratch_home=home,
        )
        config = replace(config, workspace=self._folder or self._scratch_folder(f"user-{user}"))
        options = self._with_runtime(config, options_for(request, tools), request.user)
        async with open_local(config, options) as session:
            yield ScriptedHubSession(session, self._script)

    def _with_runtime(
        self, config: Config, options: SessionOptions, user: str | None
    ) -> SessionOptions:
        """Have the script serve as whatever was asked for, with nothing else to fail over to."""
        wanted = options.requirements
        runtime = ScriptedRuntime(
            self._script,
            wanted.model if wanted else config.settings.model,
            wanted.accept[0] if wanted and wanted.accept else "local",
            user,
        )
        choice = RuntimeChoice(runtime.id, runtime.model, runtime.cost_class)
        return replace(options, runtime=runtime, choice=choice, offers=MachineOffers)

    def _scratch_folder(self, name: str) -> Path:
        with self._lock:
            if not self._scratch:
                self._scratch = resolve_path(tempfile.mkdtemp(prefix="soba-scripted-"))
                # A result's kept files are read from here, perhaps after this object has gone.
                atexit.register(shutil.rmtree, self._scratch, ignore_errors=True)
                add_scratch_home(self._scratch / "home")
        (folder := self._scratch / name).mkdir(exist_ok=True)
        return folder
