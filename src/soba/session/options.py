"""The options with which a local session is opened."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from soba.config.loader import StrPath
from soba.core.hub_protocol import Access
from soba.core.offers import MachineOffers, RuntimeChoice, RuntimeRequirements
from soba.core.protocols import Approver, ToolProtocol
from soba.engine.run_environment import ChargeEstimate
from soba.engine.tool_pipeline import ToolHooks


class SessionOptions(Struct, frozen=True, kw_only=True):
    """How a session is opened, besides its configuration."""

    tools: Sequence[ToolProtocol] = ()
    """The app's own."""
    hooks: ToolHooks = ToolHooks()
    approve: Approver | None = None
    resume: str | None = None
    """The id of a saved session."""
    name: str | None = None
    """The id of a new session."""
    added: Sequence[StrPath] = ()
    """More folders that tools may read and write."""
    save: bool = True
    record: bool = True
    stream: bool = True
    requirements: RuntimeRequirements | None = None
    """What to match the runtime against. With none, the configuration decides."""
    handoff: bool = False
    fallback: RuntimeRequirements = RuntimeRequirements()
    """With no `requirements`, what a hand-off may move to."""
    offers: Callable[[], MachineOffers] | None = None
    """All that may serve, if that is less than what the machine has."""
    choice: RuntimeChoice | None = None
    """The outcome of a match that was made already."""
    access: Access | None = None
    """For a run from a hub: it is confined to the workspace, and has this much of that."""
    charge_estimate: ChargeEstimate | None = None
    """For a run that a budget pays for."""
