"""The interface of a driver for an agent's command line, and finding the installed program."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from soba.config.credentials import key_variables
from soba.config.loader import Config
from soba.core.images import Image
from soba.core.models import Effort
from soba.core.offers import RuntimeOffer, UnavailableRuntime
from soba.engine.run import RunOutcome
from soba.policy.untrusted_path import trusted_path, untrusted_folders
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.system.programs import trusted_program


class AgentExecutable(Struct, frozen=True):
    """An agent's installed executable, and the environment to start it in."""

    path: str
    environment: Mapping[str, str]
    """Its variables. Probes and runs get the same, since a key among them changes who pays."""

    def without_path_entries(self, folders: Iterable[Path]) -> "AgentExecutable":
        """Return a copy whose PATH has no relative entry and none inside `folders`.

        The agent runs `git` and other programs from its PATH with no sandbox.
        """
        path = trusted_path(self.environment, folders)
        return AgentExecutable(self.path, {**self.environment, "PATH": path})


class AgentDriverInput(Struct, frozen=True, kw_only=True):
    """What an agent is asked to do in one run, and with which model and limits."""

    prompt: str
    images: tuple[Image, ...]
    model: str | None
    """None lets the agent choose."""
    effort: Effort | None
    offer: RuntimeOffer
    command_timeout_ms: int
    """A command's default timeout. The model may ask for up to `max_command_timeout_ms`."""
    max_command_timeout_ms: int


class AgentDriver(Struct, frozen=True, kw_only=True):
    """The facts and functions that adapt one agent's command line to Soba."""

    program: str
    install_command: str
    vendor: str
    """The provider whose profiles describe its models, or "" if there is none."""
    key_variables: frozenset[str]
    """The providers' keys that the program itself may need. It gets no others."""
    probe: Callable[[AgentExecutable], Awaitable[RuntimeOffer | UnavailableRuntime]]
    """Finds what it offers. It spends no tokens, touches no workspace and leaves no process."""
    run: Callable[[AgentExecutable, AgentDriverInput, AgentBridge], Awaitable[RunOutcome]]
    """Does one task in a process of its own, which never outlives the call.

    A failure is a ModelError whose code is `auth`, `plan_limit`, `quota`, `rate_limit`,
    `overflow`, `server` or `runtime`; or `no_thread` if the thread to resume is gone.
    """
    find: Callable[[Config], AgentExecutable | None] | None = None
    """Finds the program and its environment, where a search of PATH for `program` will not do."""
    probe_seconds: float = 15


def find_program(driver: AgentDriver, config: Config) -> AgentExecutable | None:
    """The agent's installed program, unless only a copy in the workspace can be found."""
    if driver.find:
        return driver.find(config)
    if not (path := trusted_program(driver.program, untrusted_folders([config.workspace]))):
        return None
    withheld = key_variables(config) - driver.key_variables
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    return AgentExecutable(path, environment).without_path_entries([config.workspace])
