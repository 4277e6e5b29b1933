"""Making a driver for one of the agents in `acpAgents`."""

import os
import shlex
import shutil
from functools import partial

from soba.config.acp_agents import expand_env
from soba.config.credentials import AGENT_KEY_VARIABLES, key_variables
from soba.config.loader import Config
from soba.config.providers import VENDORS
from soba.core.errors import ConfigError
from soba.core.events import Emit
from soba.core.offers import RuntimeOffer, UnavailableRuntime
from soba.policy.untrusted_path import trusted_path, untrusted_folders
from soba.runtimes.agents.acp import detection, session
from soba.runtimes.agents.acp.agent import AcpAgent
from soba.runtimes.agents.acp.connection import NESTED_VARIABLE, START_SECONDS
from soba.runtimes.agents.acp.gemini_cli import GeminiCli
from soba.runtimes.agents.acp.opencode import Opencode
from soba.runtimes.agents.driver import AgentDriver, AgentExecutable
from soba.runtimes.agents.factory import AgentFactory
from soba.runtimes.agents.runtime import AgentRuntime
from soba.system.programs import is_in_writable_folder

_PRESETS: dict[str, type[AcpAgent]] = {"opencode": Opencode, "gemini-cli": GeminiCli}


class AcpAgentFactory:
    """The `RuntimeFactory` of every ACP agent."""

    async def probe(
        self, runtime_id: str, config: Config, earlier: RuntimeOffer | None = None
    ) -> RuntimeOffer | UnavailableRuntime:
        """Start the agent, and ask what it offers."""
        try:
            return await _factory(runtime_id, config).probe(runtime_id, config)
        except ConfigError as error:
            return UnavailableRuntime(runtime_id, str(error), _show_entry(runtime_id))

    async def open(
        self, runtime_id: str, model: str | None, config: Config, notify: Emit, stream: bool
    ) -> AgentRuntime:
        """Check that the agent can serve. No process stays running."""
        try:
            factory = _factory(runtime_id, config)
        except ConfigError as error:
            raise ConfigError(f"{runtime_id} cannot be used. {error}") from error
        return await factory.open(runtime_id, model, config, notify, stream)


def _factory(runtime_id: str, config: Config) -> AgentFactory:
    # `soba acp` reads the same settings as the Soba that started it, and would start itself again.
    if os.environ.get(NESTED_VARIABLE):
        raise ConfigError("This Soba is itself serving as an ACP agent, so it starts none.")
    agent = _PRESETS.get(runtime_id, AcpAgent)(runtime_id, config)
    program = _find_program(agent, config)
    return AgentFactory(
        AgentDriver(
            program=shlex.quote(agent.command),
            install_command=agent.install_command or _show_entry(runtime_id),
            vendor="",
            key_variables=agent.key_variables,
            probe=partial(detection.probe, agent),
            run=partial(session.run, agent),
            find=lambda config: program,
            probe_seconds=START_SECONDS,
        )
    )


def _find_program(agent: AcpAgent, config: Config) -> AgentExecutable | None:
    """The agent's program, with links unresolved: a version manager's shim goes by its name."""
    keys = {*key_variables(config), *AGENT_KEY_VARIABLES, "GOOGLE_API_KEY"}
    withheld = {*keys, *(vendor.api_key_env for vendor in VENDORS.values())} - agent.key_variables
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    environment |= expand_env(agent.settings)
    environment["PATH"] = trusted_path(environment, [config.workspace])
    if not (path := shutil.which(os.path.expanduser(agent.command), path=environment["PATH"])):
        return None
    if is_in_writable_folder(path, untrusted_folders([config.workspace])):
        raise ConfigError(f"Its program, {path}, is in the workspace, where a model can change it.")
    return AgentExecutable(path, environment)


def _show_entry(runtime_id: str) -> str:
    return f"soba config set acpAgents.{runtime_id} JSON"
