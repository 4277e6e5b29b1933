"""The protocol's methods, and the sessions that one editor has open."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import acp
from acp import schema
from soba.acp.errors import explained, failure
from soba.acp.mcp_servers import Server, with_servers
from soba.acp.prompts import Block
from soba.acp.thread import Thread
from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.core.version import __version__
from soba.session.local import SessionOptions
from soba.store import sessions

Configure = Callable[[str | None], Config]
"""Gives the configuration of a folder, or with None that of the process's own."""

_CAPABILITIES = schema.AgentCapabilities(
    load_session=True,
    prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
    mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
    session_capabilities=schema.SessionCapabilities(
        list=schema.SessionListCapabilities(),
        resume=schema.SessionResumeCapabilities(),
        close=schema.SessionCloseCapabilities(),
        additional_directories=schema.SessionAdditionalDirectoriesCapabilities(),
    ),
)
_SET_UP = schema.TerminalAuthMethod(
    id="set-up", name="Set up a model", description="Choose a provider", args=["--set-up"]
)


class Agent:
    """The SDK finds these methods by name, and passes each field of a request as a keyword."""

    _client: acp.Client

    def __init__(self, configure: Configure) -> None:
        self._configure = configure
        self._threads: dict[str, Thread] = {}
        self._takes_notices = False

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None, **_: Any
    ) -> schema.InitializeResponse:
        can = client_capabilities or schema.ClientCapabilities()
        self._takes_notices = bool(can.session and can.session.notices)
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_capabilities=_CAPABILITIES,
            auth_methods=[_SET_UP] if can.auth and can.auth.terminal else [],
            agent_info=schema.Implementation(name="soba", title="Soba", version=__version__),
        )

    async def authenticate(self, method_id: str, **_: Any) -> None:
        """The set-up has saved its choice already, and each session reads that as it opens."""
        if method_id != _SET_UP.id:
            raise failure("config", f"There is no method of authentication `{method_id}`.")

    async def new_session(self, **request: Any) -> schema.NewSessionResponse:
        thread = await self._open(None, **request)
        return schema.NewSessionResponse(session_id=thread.id, **await thread.choices.offer())

    async def resume_session(self, session_id: str, **request: Any) -> schema.ResumeSessionResponse:
        thread = await self._open(session_id, **request)
        return schema.ResumeSessionResponse(**await thread.choices.offer())

    async def load_session(self, session_id: str, **request: Any) -> schema.LoadSessionResponse:
        thread = await self._open(session_id, **request)
        await thread.replay()
        return schema.LoadSessionResponse(**await thread.choices.offer())

    async def list_sessions(self, cwd: str | None, **_: Any) -> schema.ListSessionsResponse:
        with explained():
            config = self._configure(cwd)
            workspace = config.workspace if cwd else None
            saved = sessions.summaries(config.session_folder, None, workspace)
        return schema.ListSessionsResponse(
            sessions=[
                schema.SessionInfo(
                    session_id=one.id, cwd=one.workspace, title=one.title, updated_at=one.updated
                )
                for one in saved
                if one.workspace
            ]
        )

    async def close_session(self, session_id: str, **_: Any) -> None:
        if thread := self._threads.pop(session_id, None):
            await thread.aclose()

    async def prompt(self, session_id: str, prompt: list[Block], **_: Any) -> schema.PromptResponse:
        return await self._thread(session_id).prompt(prompt)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if thread := self._threads.get(session_id):
            thread.session.cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        await self._thread(session_id).choose("mode", mode_id)

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        thread = self._thread(session_id)
        await thread.choose(config_id, str(value))
        return schema.SetSessionConfigOptionResponse(config_options=[*thread.choices.options()])

    async def aclose(self) -> None:
        await asyncio.gather(*(thread.aclose() for thread in self._threads.values()))

    def _thread(self, session_id: str) -> Thread:
        if session_id not in self._threads:
            raise failure("session", f"The session `{session_id}` is not open. Load it first.")
        return self._threads[session_id]

    async def _open(
        self,
        resume: str | None,
        /,
        cwd: str,
        mcp_servers: list[Server] | None,
        additional_directories: list[str] | None,
        **_: Any,
    ) -> Thread:
        added = additional_directories or []
        for folder in (cwd, *added):
            if not os.path.isabs(folder):
                raise failure("config", f"The folder `{folder}` must be an absolute path.")
        with explained():
            config = with_servers(self._configure(cwd), mcp_servers or [])
            secrets = known_secrets(config)
        options = SessionOptions(resume=resume, added=added)
        if resume in self._threads:  # an editor that reloads a thread does not close it first
            earlier = self._threads.pop(resume)
            await earlier.aclose()
            if not earlier.log.exists():
                options = SessionOptions(name=resume, added=added)
        thread = Thread(self._client)
        with explained(secrets):
            await thread.open(config, options, self._takes_notices)
        self._threads[thread.id] = thread
        return thread
