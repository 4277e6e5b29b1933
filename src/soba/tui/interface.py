"""The interface's state, and what it does with what the user enters."""

import asyncio
import contextlib
import importlib
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.styles import DynamicStyle, Style

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.core.errors import SobaError
from soba.tui import commands, external_programs, keys, language, layout
from soba.tui.completion import Completions
from soba.tui.dialogues import Dialogue
from soba.tui.history import SavedHistory
from soba.tui.language import _
from soba.tui.live import Live
from soba.tui.renderer import ReflowingRenderer
from soba.tui.terminal import Terminal
from soba.tui.themes import THEMES, live_styles

if TYPE_CHECKING:
    from soba.tui.session_controller import SessionController, StartupOptions
    from soba.tui.status import Status
    from soba.tui.view import View

_LONG_SECONDS = 10


class Interface:
    """The prompt comes first. The session, and all that it imports, follow while the user types."""

    view: "View"
    conductor: "SessionController"

    def __init__(self, config: Config, coloured: bool) -> None:
        self.config = config
        language.choose(config.settings.lang)
        self.terminal = Terminal(config.settings.theme, coloured)
        self.live = Live()
        self.status: Status | None = None
        self.dialogue: Dialogue | None = None
        self.work: asyncio.Task[None] | None = None
        """The run, or the command, that has the session to itself."""
        self.ready = asyncio.Event()
        self.last_typed = 0.0
        self.draft = Buffer(
            multiline=True,
            history=SavedHistory(config.home.state / "history.jsonl", known_secrets(config)),
            completer=ThreadedCompleter(Completions(self)),
            complete_while_typing=True,
            on_text_changed=self._typed,
        )
        self.line = Buffer(
            multiline=False,
            on_text_changed=lambda line: self.dialogue.typed(line.text) if self.dialogue else None,
        )
        styles = {name: Style.from_dict(live_styles(theme)) for name, theme in THEMES.items()}
        self.app: Application[None] = Application(
            layout=layout.build(self),
            key_bindings=keys.bindings(self),
            style=DynamicStyle(lambda: styles[self.terminal.theme]),
            output=self.terminal.output,
            erase_when_done=True,
        )
        # Esc also starts the codes of other keys, so it is known only after these two waits.
        self.app.ttimeoutlen, self.app.timeoutlen = 0.03, 0.03
        self.app.renderer = ReflowingRenderer(self.app.renderer.style, self.terminal.output)
        self.terminal.app = self.app
        self._borrower: asyncio.Task[Any] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_dialogue = asyncio.Lock()

    async def run(self, opening: "Callable[[], StartupOptions]", typed: str = "") -> None:
        """Raises whatever kept the session from opening, with the terminal restored."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _loop, context: self._crash(context.get("exception")))
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self.leave)
        # Ctrl-\ is for a program that has the terminal, which would inherit SIG_IGN.
        loop.add_signal_handler(signal.SIGQUIT, lambda: None)
        Vt100Parser(lambda key: store_typeahead(self.app.input, [key])).feed_and_flush(typed)
        self.spawn(self._start(opening))  # which begins once the first frame is drawn
        try:
            with contextlib.suppress(EOFError):
                await self.app.run_async(set_exception_handler=False)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self.ready.is_set():
                await self.conductor.close()
            self.terminal.lent = False
            self.terminal.flush()

    async def _start(self, opening: "Callable[[], StartupOptions]") -> None:
        await asyncio.to_thread(importlib.import_module, "soba.tui.session_controller")
        from soba.tui.session_controller import SessionController

        try:
            self.conductor = SessionController(self, opening())
            await self.conductor.start()
        except SobaError as error:
            self._crash(error)
            return
        self.conductor.begin()  # its task goes before any that was typed meanwhile
        self.ready.set()
        while True:
            await asyncio.sleep(0.1)
            if self.work and not self.dialogue:
                self.app.invalidate()  # turns the spinner

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Do `work` beside the keyboard. An expected error is shown, and any other ends the app."""

        async def guarded() -> None:
            try:
                await work
            except SobaError as error:
                await self.ready.wait()
                self.view.fail(self.conductor.session.secrets.scrub(str(error)))
            except Exception as error:
                self._crash(error)
            if self.ready.is_set():
                self.conductor.refresh()

        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _task: work.close())
        return task

    def submit(self, text: str) -> None:
        async def enter() -> None:
            await self.ready.wait()
            one_line = "\n" not in text
            if one_line and commands.is_command(text):
                await commands.execute(self, text.strip(), echo=True)
            elif one_line and text.startswith("!"):
                await external_programs.run_directly(self, text[1:])
            else:
                await self.conductor.say(text[1:] if text.startswith((" !", " /")) else text)

        self.spawn(enter())

    def put_back(self, text: str) -> None:
        """Return `text` to the input, before whatever has been typed since."""
        self.draft.document = Document("\n".join(filter(None, [text, self.draft.text])))

    def command(self, text: str) -> None:
        """Do what a key stands for."""

        async def execute() -> None:
            await self.ready.wait()
            await commands.execute(self, text, echo=False)

        self.spawn(execute())

    async def alone(self, activity: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do `work` once the session is free, with a spinner. Esc cancels it, and gives None."""
        while self.work:
            await asyncio.wait([self.work])
        began = self.live.began = time.monotonic()
        self.live.activity, self.live.hint = activity, ""
        task = self.work = asyncio.ensure_future(work())

        def ended(_task: object) -> None:
            self.work = self.live.began = None
            if time.monotonic() - began > _LONG_SECONDS:
                self.terminal.bell()

        task.add_done_callback(ended)
        try:
            await asyncio.wait([task])
        finally:
            if not task.done():
                task.cancel()
                await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def ask(self, dialogue: Dialogue) -> Any:
        async with self._one_dialogue:
            self.line.reset()
            self.draft.complete_state = None
            self.dialogue = dialogue
            self.app.layout.focus(self.line)
            self.terminal.repaint()
            try:
                return await dialogue.answer
            finally:
                self.dialogue = None
                self.app.layout.focus(self.draft)
                self.terminal.repaint()

    async def lend(self, borrower: Callable[[], Awaitable[Any]]) -> None:
        """Hold back all printing while another program has the terminal."""
        self.terminal.flush()
        self.terminal.lent, self._borrower = True, asyncio.current_task()
        try:
            await borrower()
        finally:
            self.terminal.lent, self._borrower = False, None
            self.terminal.repaint()

    def cancel(self) -> None:
        if self.work:
            self.work.cancel()

    def leave(self, *, confirm: bool = False) -> None:
        hint = _("Ctrl-C again, or Ctrl-D, leaves.")
        if confirm and self.live.hint != hint:
            self.live.hint = hint
        elif self.app.is_running and not self.app.is_done:
            self.app.exit()
            if self._borrower:  # the app cannot end until it has the terminal back
                self._borrower.cancel()

    def _typed(self, _draft: Buffer) -> None:
        self.last_typed = time.monotonic()
        if self.draft.text:
            self.live.hint = ""

    def _crash(self, error: BaseException | None) -> None:
        if error and self.app.is_running and not self.app.is_done:
            self.app.exit(exception=error)
