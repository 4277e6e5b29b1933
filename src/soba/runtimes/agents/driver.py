"""What is particular to one agent's command line, and how it is found."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from soba.config.credentials import key_variables
from soba.config.loader import Config
from soba.core.images import Image
from soba.core.models import Effort
from soba.core.offers import Offer, UnavailableRuntime
from soba.engine.run import RunOutcome
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.system.programs import is_in_writable_folder, trusted_program


class AgentProgram(Struct, frozen=True):
    path: str
    environment: Mapping[str, str]
    """The same for a probe as for a run, since a key in it changes who pays."""

    def without_path_entries(self, folders: Iterable[Path]) -> "AgentProgram":
        """With nothing of these folders on its PATH, as it runs `git` and more with no sandbox."""
        untrusted = _untrusted(folders)
        kept = (
            folder
            for folder in os.get_exec_path(self.environment)
            if os.path.isabs(folder) and not is_in_writable_folder(folder, untrusted)
        )
        path = os.pathsep.join(kept) or os.defpath
        return AgentProgram(self.path, {**self.environment, "PATH": path})


class AgentTask(Struct, frozen=True, kw_only=True):
    prompt: str
    images: tuple[Image, ...]
    model: str | None
    """None is Auto."""
    effort: Effort | None
    offer: Offer
    command_ms: int
    """How long a command may take, unless the model asks for up to `most_command_ms`."""
    most_command_ms: int


class AgentDriver(Struct, frozen=True, kw_only=True):
    """All that is particular to one agent's command line."""

    program: str
    install_command: str
    vendor: str
    """The provider whose profiles describe its models."""
    key_variables: frozenset[str]
    """The providers' keys that the program itself may need. It gets no others."""
    probe: Callable[[AgentProgram], Awaitable[Offer | UnavailableRuntime]]
    """Finds what it offers. It spends no tokens, touches no workspace and leaves no process."""
    run: Callable[[AgentProgram, AgentTask, AgentBridge], Awaitable[RunOutcome]]
    """Does one task in a process of its own, which never outlives the call.

    A failure is a ModelError whose code is `auth`, `plan_limit`, `quota`, `rate_limit`,
    `overflow`, `server` or `runtime`; or `no_thread` if the thread to resume is gone.
    """


def find_program(driver: AgentDriver, config: Config) -> AgentProgram | None:
    """The agent's installed program, unless only a copy in the workspace can be found."""
    if not (path := trusted_program(driver.program, _untrusted([config.workspace]))):
        return None
    withheld = key_variables(config) - driver.key_variables
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    return AgentProgram(path, environment).without_path_entries([config.workspace])


def _untrusted(folders: Iterable[Path]) -> list[Path]:
    """These programs install themselves in the home folder, which is often where one stands."""
    return [folder for folder in folders if not Path.home().resolve().is_relative_to(folder)]
