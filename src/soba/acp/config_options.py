"""What an editor's user can choose in a session: the permission mode, model and reasoning."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from acp import schema

from soba.acp.update_queue import SessionUpdate
from soba.config.endpoint import ProviderEndpoint
from soba.config.runtime_registry import runtime_entries
from soba.config.settings import Mode
from soba.core.errors import ConfigError
from soba.core.models import Reasoning
from soba.core.offers import RuntimeOffer
from soba.runtimes.detection import probe
from soba.runtimes.model_inventory import list_provider_models, ready_endpoints
from soba.session.local import LocalSession

T = TypeVar("T")

_MODES: dict[Mode, str] = {
    "read-only": "Changes nothing",
    "ask": "Asks before edits and commands",
    "auto": "Edits the workspace, and runs commands in the sandbox",
    "full": "No sandbox",
}
_PLAN = "plan"
_CHOICES: dict[str, str | None] = {
    **dict(_MODES.items()),
    _PLAN: "Investigates read-only, and proposes a plan for you to approve",
}
_LISTING_TIMEOUT_SECONDS = 2


class SessionConfigOptions:
    """Lists one session's options for the editor, and applies the user's choices."""

    def __init__(self, session: LocalSession, send: Callable[[SessionUpdate], None]) -> None:
        self._session = session
        self._send = send
        self._responded = False
        self._models: dict[str, list[str]] = {}
        self._listings: list[asyncio.Task[None]] = []

    async def response_fields(self) -> dict[str, Any]:
        """Start listing models, and return the fields of a response that opens a session.

        The models of agents and of slow providers are sent later, as updates.
        """
        config = self._session.config

        async def list_provider(endpoint: ProviderEndpoint) -> None:
            found = await list_provider_models(config, endpoint)
            self._models[endpoint.provider.id] += [f"{m.provider}/{m.id}" for m in found.models]
            if self._responded:
                self._send_options()

        async def list_agent_models(name: str) -> None:
            if isinstance(found := await probe(name, config), RuntimeOffer):
                self._models[name] = [f"{name}/auto", *(f"{name}/{m.id}" for m in found.models)]
                self._send_options()

        for endpoint in ready_endpoints(config):
            self._models[endpoint.provider.id] = []
            self._listings.append(asyncio.create_task(list_provider(endpoint)))
        if self._listings:
            await asyncio.wait(self._listings, timeout=_LISTING_TIMEOUT_SECONDS)
        self._responded = True
        agents = runtime_entries(config.settings)
        self._listings += [asyncio.create_task(list_agent_models(name)) for name in agents]
        # Editors that predate configuration options know only `modes`.
        modes = [schema.SessionMode(id=m, name=m, description=text) for m, text in _CHOICES.items()]
        return {
            "modes": schema.SessionModeState(current_mode_id=self._mode, available_modes=modes),
            "config_options": self.current(),
        }

    def current(self) -> list[schema.SessionConfigOptionSelect]:
        """Return each option, with its current value and the values that are known so far."""
        session = self._session
        model = f"{session.runtime_id}/{session.model}"
        models = [name for names in self._models.values() for name in names]
        options = [
            _select("mode", "Permissions", "mode", self._mode, _CHOICES),
            _select("model", "Model", "model", model, dict.fromkeys(models)),
        ]
        if len(levels := self._reasoning_levels()) > 1:
            level = str(session.runtime_status().effective)
            options.append(
                _select("reasoning", "Reasoning", "thought_level", level, dict.fromkeys(levels))
            )
        return options

    async def set_option(self, option: str, value: str) -> None:
        """Apply a choice and send the new options. An unknown one raises ConfigError."""
        session = self._session
        if option == "mode":
            modes: dict[str, Mode] = {mode: mode for mode in _MODES}
            session.permissions = _one_of(modes | {_PLAN: session.permissions}, value, "mode")
            session.planning = value == _PLAN
            self.send_mode()
            return
        if option == "model":
            runtime, _, model = value.partition("/")
            await session.switch(runtime, model or None)
        elif option == "reasoning":
            session.request_reasoning(_one_of(self._reasoning_levels(), value, "reasoning level"))
        else:
            raise ConfigError(f"There is no option `{option}`.")
        self._send_options()

    def send_mode(self) -> None:
        """Tell the editor the mode, after a change."""
        self._send(schema.CurrentModeUpdate(current_mode_id=self._mode))
        self._send_options()

    def close(self) -> None:
        """Cancel the model listings that are still running."""
        for listing in self._listings:
            listing.cancel()

    @property
    def _mode(self) -> str:
        """The mode as an editor shows it, which has planning as one more."""
        return _PLAN if self._session.planning else self._session.permissions

    def _reasoning_levels(self) -> dict[str, Reasoning]:
        status = self._session.runtime_status()
        return {str(level): level for level in (*status.choices, status.effective)}

    def _send_options(self) -> None:
        self._send(schema.ConfigOptionUpdate(config_options=[*self.current()]))


def _select(
    key: str, name: str, category: str, current: str, values: dict[str, str | None]
) -> schema.SessionConfigOptionSelect:
    """Build a drop-down option from `values`, which maps each value to its description.

    The current value is offered even if it is not among them.
    """
    options = [
        schema.SessionConfigSelectOption(value=value, name=value, description=text)
        for value, text in (values if current in values else {current: None} | values).items()
    ]
    return schema.SessionConfigOptionSelect(
        id=key, name=name, category=category, current_value=current, options=options
    )


def _one_of(known: dict[str, T], value: str, noun: str) -> T:
    if value not in known:
        raise ConfigError(f"There is no {noun} `{value}`. Choose from: {', '.join(known)}.")
    return known[value]
