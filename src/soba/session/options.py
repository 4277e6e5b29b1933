"""The options with which a local session is opened."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from soba.config.loader import StrPath
from soba.core.budget import Budget
from soba.core.builtin_tools import FILE_TOOLS, ToolSelection
from soba.core.offers import Access, MachineOffers, RuntimeChoice, RuntimeRequirements
from soba.core.protocols import Approver, ToolProtocol
from soba.core.questions import AskUser
from soba.engine.runtime import Runtime
from soba.engine.tool_pipeline import ToolHooks

if TYPE_CHECKING:
    from soba.core.app_messages import AppMessage
HookFunction = Callable[[dict[str, Any]], Any]
"""An app's hook. It gets a script's input, and returns None or a script's answer, or awaits one."""


class SessionOptions(Struct, frozen=True, kw_only=True):
    """How a session is opened, besides its configuration."""

    tools: Sequence[ToolProtocol] = ()
    """The app's own tools."""
    hooks: ToolHooks = ToolHooks()
    hook_functions: Mapping[str, Sequence[HookFunction]] = {}
    """The app's hooks by event, which run after those of the setting `hooks`."""
    approve: Approver | None = None
    ask_user: AskUser | None = None
    """Puts the model's questions to a person. Without it there is no `ask_user` tool."""
    system: str | None = None
    """The system prompt, in place of Soba's own."""
    instructions: str | None = None
    """Text to add to the system prompt."""
    builtin_tools: Sequence[str] | None = None
    """The names of the built-in tools to offer, if not all."""
    max_turns: int | None = None
    """An app's limit on turns. In a run from a hub, it can only lower the owner's."""
    messages: "Sequence[AppMessage]" = ()
    """An earlier conversation, with which a new session begins."""
    plan: bool = False
    """Whether the session starts by planning."""
    resume: str | None = None
    """The id of a saved session to resume."""
    name: str | None = None
    """The id to give a new session."""
    added: Sequence[StrPath] = ()
    """More folders that tools may read and write."""
    check: str | None = None
    """The command that verifies each run, in place of the setting `checkCommand`."""
    save: bool = True
    record: bool = True
    stream: bool = True
    requirements: RuntimeRequirements | None = None
    """What to match the runtime against. With none, the configuration decides."""
    starts_as_configured: bool = False
    """Whether the settings name the first runtime, which must then meet `requirements`."""
    handoff: bool = False
    fallback: RuntimeRequirements = RuntimeRequirements()
    """What a hand-off may move to, if there are no `requirements`."""
    offers: Callable[[], MachineOffers] | None = None
    """Returns the runtimes that may serve, if those are fewer than the machine has."""
    choice: RuntimeChoice | None = None
    """The outcome of a match that was made already."""
    runtime: Runtime | None = None
    """An open runtime that serves in place of any of the machine's, in an app's tests."""
    access: Access | None = None
    """The access that a run from a hub has to the workspace, to which it is confined."""
    budget: Budget | None = None
    """What each model request reserves its cost from."""
    before_step: Callable[[], Awaitable[None]] | None = None
    """Awaited before each model request and each tool call, so that it can hold the run."""

    @property
    def tool_selection(self) -> ToolSelection:
        """The built-in tools that `builtin_tools` leaves."""
        return ToolSelection(self.builtin_tools)

    @property
    def has_files(self) -> bool:
        """Whether the model has a tool for the workspace: Soba's, or the app's in place of one."""
        replaces = any(tool.spec.name in FILE_TOOLS for tool in self.tools)
        return self.access != "none" and (self.tool_selection.has_file_tools or replaces)
