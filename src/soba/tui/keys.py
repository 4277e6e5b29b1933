"""What the keys do, on top of prompt_toolkit's Emacs bindings."""

import time
from typing import TYPE_CHECKING

from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from soba.tui import commands, external_programs
from soba.tui.dialogues import Picker, Question

if TYPE_CHECKING:
    from soba.tui.interface import Interface

_STEPS = {"up": -1, "c-p": -1, "down": 1, "c-n": 1, "pageup": -10, "pagedown": 10}

# A question can appear in mid-word, and the word's next letter must not answer it.
_TYPING_SECONDS = 0.7

_SEQUENCES = {
    "\x1b[13;2u": Keys.ControlJ,  # Shift-Enter, as kitty and as xterm send it
    "\x1b[27;2;13~": Keys.ControlJ,
    "\x1b[I": Keys.Ignore,  # focus gained and lost, whose Esc would cancel the run
    "\x1b[O": Keys.Ignore,
}


def bindings(ui: "Interface") -> KeyBindings:
    ANSI_SEQUENCES.update(_SEQUENCES)
    keys = KeyBindings()
    in_dialogue = Condition(lambda: ui.dialogue is not None)
    drafting = ~in_dialogue & ~is_searching
    asked = Condition(lambda: isinstance(ui.dialogue, Question))
    _dialogue_keys(ui, keys, in_dialogue)

    @keys.add("enter", filter=drafting)
    def submit(event: KeyPressEvent) -> None:
        draft, state = ui.draft, ui.draft.complete_state
        if state and state.current_completion and not draft.text.startswith("/"):
            draft.insert_text(" ")  # takes the highlighted path
        elif draft.document.text_before_cursor.endswith("\\"):
            draft.delete_before_cursor()
            draft.newline(copy_margin=False)
        else:
            text = draft.text
            draft.reset(append_to_history=True)
            ui.submit(text)

    @keys.add("escape", "enter", filter=drafting)
    @keys.add("c-j", filter=drafting)
    def newline(event: KeyPressEvent) -> None:
        ui.draft.newline(copy_margin=False)

    @keys.add(Keys.BracketedPaste, filter=drafting)
    def paste(event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        ui.draft.insert_text(text if ui.draft.cursor_position else commands.as_task(text))

    @keys.add("escape", filter=drafting)
    def escape(event: KeyPressEvent) -> None:
        if ui.draft.complete_state:
            ui.draft.cancel_completion()
        else:
            ui.cancel()

    @keys.add("c-c", filter=~is_searching)
    def interrupt(event: KeyPressEvent) -> None:
        if ui.dialogue:
            ui.dialogue.settle(None)
        elif ui.work:
            ui.cancel()
        elif ui.draft.text:
            ui.draft.reset(append_to_history=True)
        else:
            ui.leave(confirm=True)

    @keys.add("c-d", filter=Condition(lambda: not ui.app.current_buffer.text) & ~is_searching)
    def leave(event: KeyPressEvent) -> None:
        ui.leave()

    @keys.add("c-g", filter=drafting)
    def edit(event: KeyPressEvent) -> None:
        ui.spawn(external_programs.edit_draft(ui))

    @keys.add("c-z")
    def suspend(event: KeyPressEvent) -> None:
        ui.app.suspend_to_background()

    @keys.add("f2", filter=drafting)
    def model(event: KeyPressEvent) -> None:
        ui.command("/model")

    @keys.add("f4", filter=drafting | asked)
    def reasoning(event: KeyPressEvent) -> None:
        ui.command("/reasoning")

    @keys.add("s-tab", filter=(drafting & ~has_completions) | asked)
    def permissions(event: KeyPressEvent) -> None:
        ui.command("/permissions")

    return keys


def _dialogue_keys(ui: "Interface", keys: KeyBindings, in_dialogue: Condition) -> None:
    @keys.add("enter", filter=in_dialogue)
    def accept(event: KeyPressEvent) -> None:
        if not isinstance(ui.dialogue, Picker) and commands.is_known(ui.line.text):
            ui.submit(ui.line.text)
            ui.line.reset()
        elif ui.dialogue:
            ui.dialogue.accept(ui.line.text)
        if isinstance(ui.dialogue, Question) and len(ui.line.text.strip()) < 2:
            ui.line.reset()  # a letter that came too early must not wait for the next Enter

    @keys.add("escape", filter=in_dialogue, eager=True)
    def back_out(event: KeyPressEvent) -> None:
        if ui.dialogue:
            ui.dialogue.settle(None)

    def move(event: KeyPressEvent) -> None:
        if ui.dialogue:
            ui.dialogue.move(_STEPS[Keys(event.key_sequence[0].key).value])

    for key in _STEPS:
        keys.add(key, filter=in_dialogue)(move)

    @Condition
    def still_drafting() -> bool:
        recent = time.monotonic() - ui.last_typed < _TYPING_SECONDS
        return isinstance(ui.dialogue, Question) and bool(ui.draft.text) and recent

    @keys.add(Keys.Any, filter=still_drafting)
    def go_on_drafting(event: KeyPressEvent) -> None:
        if event.data.isprintable():
            ui.draft.insert_text(event.data)

    @keys.add("backspace", filter=still_drafting)
    def correct_draft(event: KeyPressEvent) -> None:
        ui.draft.delete_before_cursor()
