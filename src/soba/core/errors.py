"""Soba's exceptions. Each message names the cause and, where there is one, the fix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from soba.core.offers import RejectedRuntime


class SobaError(Exception):
    """Base of the errors that Soba raises. `code` is stable; the message is for people."""

    code = "error"


class ConfigError(SobaError):
    """The configuration or the usage is wrong, and nothing was run."""

    code = "config"


class NothingConfigured(ConfigError):
    """No model is set up. In a terminal, Soba responds by starting its setup dialogue."""


class NoRuntime(SobaError):
    """No runtime matches a request. `passed_over` has each candidate's `runtime` and `reason`."""

    code = "no_runtime"

    def __init__(self, passed_over: "Sequence[RejectedRuntime]", headline: str = "") -> None:
        lines = (f"  {one.runtime}: {one.reason}" for one in passed_over)
        self.headline = headline or "No runtime matches the request."
        super().__init__("\n".join([self.headline, *lines]))
        self.passed_over = tuple(passed_over)


class NoRuntimeForImages(NoRuntime, ConfigError):
    """No match can see a run's images. Programs catch a model with no vision as a ConfigError."""

    code = ConfigError.code


class SessionError(SobaError):
    """A session cannot be used: it is unknown, busy, closed or held by another process."""

    code = "session"


class StorageError(SobaError):
    """Soba could not write one of its own files."""

    code = "storage"


class ModelError(SobaError):
    """A model request failed.

    If `retry` is true, the same request may succeed later. `wait` is the delay in seconds that the
    provider asked for, if any.
    """

    may_be_overflow = False
    """Whether the provider rejected the request without saying why, so that its size may be why."""

    def __init__(
        self, code: str, message: str, *, retry: bool = False, wait: float | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retry = retry
        self.wait = wait


class HookBlocked(SobaError):
    """One of the user's hooks has blocked something that the run cannot do without."""

    code = "hook"


class ToolError(SobaError):
    """A tool could not do what was asked. The message goes back to the model as data."""

    code = "tool"


NO_OTHER_WAY = "Do not try another way to do the same."
DO_WITHOUT = "Do without it, or say so."


def without_advice(denial: str) -> str:
    """The text of a denial for the user, without the closing advice to the model."""
    return denial.removesuffix(NO_OTHER_WAY).removesuffix(DO_WITHOUT).rstrip()


class ToolRefused(ToolError):
    """The user, the policy or a hook refused a call, which is reported as denied and not failed."""


class ActionDenied(ToolRefused):
    """The policy or the user did not allow what a tool call was about to do."""

    def __init__(self, reason: str = "") -> None:
        default = f"The user said no. {NO_OTHER_WAY}"
        super().__init__(f"Denied, so nothing was done. {reason or default}")
        self.reason = reason


class NobodyToAsk(ActionDenied):
    """An action needed approval while no run was under way. It may be asked about later."""

    def __init__(self) -> None:
        super().__init__("It needs approval, and no run was under way to ask in.")
