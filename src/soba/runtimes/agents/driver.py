"""What is particular to one agent's command line, and how it is found."""

import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol, cast

from msgspec import Struct

from soba.config.credentials import key_variables
from soba.config.loader import Config
from soba.config.providers import AGENTS
from soba.core.images import Image
from soba.core.models import Effort
from soba.core.offers import Offer, UnavailableRuntime
from soba.engine.run_context import RunOutcome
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


class AgentDriver(Protocol):
    """A module, named after the runtime."""

    KEY_VARIABLES: frozenset[str]
    """The providers' keys that the program itself may need. It gets no others."""

    async def probe(self, program: AgentProgram) -> Offer | UnavailableRuntime:
        """Spends no tokens, and touches no workspace. If cancelled, it leaves no process."""

    async def run(self, program: AgentProgram, task: AgentTask, relay: AgentBridge) -> RunOutcome:
        """Do one task in a process of its own, which never outlives the call.

        A failure is a ModelError whose code is `auth`, `plan_limit`, `quota`, `rate_limit`,
        `overflow`, `server` or `runtime`; or `no_thread` if the thread to go on with is gone.
        """


def driver_of(runtime: str) -> AgentDriver:
    return cast(AgentDriver, importlib.import_module(f"{__package__}.{runtime.replace('-', '_')}"))


def find_program(runtime: str, config: Config) -> AgentProgram | UnavailableRuntime:
    agent = AGENTS[runtime]
    if not (path := trusted_program(agent.program, _untrusted([config.workspace]))):
        return UnavailableRuntime(runtime, f"`{agent.program}` is not installed.", agent.install)
    withheld = key_variables(config) - driver_of(runtime).KEY_VARIABLES
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    return AgentProgram(path, environment).without_path_entries([config.workspace])


def _untrusted(folders: Iterable[Path]) -> list[Path]:
    """These programs install themselves in the home folder, which is often where one stands."""
    return [folder for folder in folders if not Path.home().resolve().is_relative_to(folder)]
