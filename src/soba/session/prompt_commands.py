"""The slash commands that expand to a prompt: Markdown files, skills and MCP prompts."""

from soba.config.loader import Config
from soba.core.events import Emit
from soba.core.setup_files import SetupFile
from soba.session.session_tools import SessionTools
from soba.session.skills import Skills


class PromptCommands:
    """The prompt commands of one session."""

    def __init__(self, config: Config, tools: SessionTools, skills: Skills, notify: Emit) -> None:
        self._config, self._tools, self._skills, self._notify = config, tools, skills, notify

    def files(self) -> list[SetupFile]:
        """Every command file that was found."""
        return []
