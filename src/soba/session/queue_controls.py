"""What the user says to a session during a run: steering, and their own commands' output."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from soba.config.loader import Config
from soba.core.protocols import result_byte_limit
from soba.core.secrets import Secrets
from soba.engine.runner import Runner
from soba.session.session_tools import SessionTools

if TYPE_CHECKING:
    from soba.session.runtime_selector import RuntimeSelector
    from soba.session.shared_command import SharedCommand
    from soba.tools.shell.output import SpillFiles


class QueueControls:
    """The part of `LocalSession` for messages that wait for the model."""

    config: Config
    secrets: Secrets
    _runner: Runner
    _selector: "RuntimeSelector"
    _session_tools: SessionTools

    def steer(self, text: str) -> bool:
        """Give `text` to the current run, and say whether there is one. See `Runner.steer`."""
        return self._runner.steer(text)

    @property
    def queued_messages(self) -> Sequence[str]:
        """A live view of what `steer` was given and the model has yet to get."""
        return self._runner.steering.messages

    def withdraw_message(self, index: int) -> str:
        """Take one of `queued_messages` back, and return it."""
        return self._runner.withdraw(index)

    def share_command(self, command: str) -> "SharedCommand":
        """Start to collect the output of a command that the user runs, for the model."""
        from soba.session.shared_command import SharedCommand

        # Like one of two results in a turn, as the user's prompt has to fit beside it.
        room = result_byte_limit(self._selector.runtime.context_window, 2)
        limit = min(self.config.settings.limits.command_output_bytes, room)
        return SharedCommand(command, self.secrets, self._shared_files, limit, self._runner.share)

    @cached_property
    def _shared_files(self) -> "SpillFiles":
        from soba.tools.shell.output import SpillFiles

        return SpillFiles(lambda: self._session_tools.workspace.temp)
