"""The point at which `soba.testing` takes the place of models, configuration and hubs.

Only Python code in this process can install a stand-in. It has no name that a setting, a
repository or a hub could give.
"""

import abc
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from soba.config.loader import Config, StrPath
    from soba.core.hub_protocol import RunRequest
    from soba.core.protocols import ToolProtocol
    from soba.session.local import LocalSession
    from soba.session.options import SessionOptions

_installed: list["StandIn"] = []
_installed_here: ContextVar[tuple["StandIn", ...]] = ContextVar("stand_ins", default=())


class StandIn(abc.ABC):
    """Serves the Python API's sessions in an app's tests."""

    @abc.abstractmethod
    def _load_config(
        self, workspace: "StrPath", config_path: "StrPath | None", overrides: Mapping[str, Any]
    ) -> "Config":
        """Load a local session's configuration, without the developer's own."""

    @abc.abstractmethod
    def _open_local(
        self, config: "Config", options: "SessionOptions"
    ) -> AbstractAsyncContextManager["LocalSession"]:
        """Open a session that would have used one of this machine's runtimes."""

    @abc.abstractmethod
    def _open_remote(
        self, request: "RunRequest", tools: Sequence["ToolProtocol"]
    ) -> AbstractAsyncContextManager[Any]:
        """Open a session that would have gone to a hub. It has a `RemoteSession`'s members."""


def install(stand_in: StandIn) -> None:
    """Have `stand_in` serve the sessions that any thread opens from now on."""
    _installed.append(stand_in)
    _installed_here.set((*_still_installed_here(), stand_in))


def uninstall(stand_in: StandIn) -> None:
    """Undo `install`. It may be called in another task, as an async fixture does."""
    _installed.remove(stand_in)
    _installed_here.set(_still_installed_here())


def find_stand_in(model: object) -> StandIn | None:
    """The stand-in for a session with this `model` keyword, if there is one.

    The latest of the caller's own task or thread comes first, so that tests can run side by side.
    """
    if isinstance(model, StandIn):
        return model
    return next(reversed(_still_installed_here() or _installed[:]), None)


def _still_installed_here() -> tuple[StandIn, ...]:
    return tuple(one for one in _installed_here.get() if one in _installed)
