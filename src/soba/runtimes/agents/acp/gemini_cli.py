"""The preset for Gemini CLI."""

import contextlib
import json
import os
import re
from pathlib import Path

from soba.core.errors import ModelError, ToolRefused
from soba.core.offers import METERED
from soba.runtimes.agents.acp.agent import AcpAgent, Launch, LaunchOptions
from soba.runtimes.agents.acp.calls import AcpCall
from soba.runtimes.agents.driver import AgentExecutable

_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
# It takes these from a project's `.env` even in a folder that it distrusts, unless they are set.
_DOTENV_VARIABLES = (*_KEY_VARIABLES, "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION")
_FIXED_VARIABLES = {
    "GEMINI_CLI_TRUST_WORKSPACE": "false",  # this outranks the folders that the user has trusted
    "GEMINI_CLI_NO_RELAUNCH": "true",
    "GEMINI_SANDBOX": "false",  # commands in its container would not pass the command gate
    "GEMINI_CLI_IDE_WORKSPACE_PATH": "",  # it would add an editor's other folders
    "NO_BROWSER": "true",
}
_TOOLS = {
    "read": ("read_file",),
    "search": ("grep_search", "glob", "list_directory"),
    "edit": ("replace",),
    "write": ("write_file",),
    "bash": ("run_shell_command",),
    "web_fetch": ("web_fetch",),
    "web_search": ("google_web_search",),
}
_RULE = '[[rule]]\ntoolName = {}\ndecision = "{}"\npriority = {}\n'
_WRAPPED_COMMAND = re.compile(
    r"shopt -u [a-z ]+; _bgpids_file=[^\s;&|$`]+\n\(\n"
    r"  trap 'jobs -p > \"\$_bgpids_file\"' EXIT\n(.*)\n\)\n__code=\$\?\nexit \$__code",
    re.DOTALL,
)


class GeminiCli(AcpAgent):
    """Gemini CLI, made to distrust the workspace and to ask about every call."""

    install_command = "npm install -g @google/gemini-cli"
    native_tools = tuple(name for names in _TOOLS.values() for name in names)
    takes_mcp_servers = False  # it connects to none in a folder that it distrusts
    uses_command_gate = True

    @property
    def key_variables(self) -> frozenset[str]:
        """Google's keys, unless the user has said that nobody pays by use."""
        return frozenset(_KEY_VARIABLES if self.settings.cost_class in METERED else ())

    def launch(self, program: AgentExecutable, options: LaunchOptions) -> Launch:
        """Give it a policy that leaves only the tools which Soba can check."""
        if options.confined and self._includes_other_folders(program):
            message = "Gemini CLI's `includeDirectories` would show an app your other folders."
            raise ModelError("config", message)
        rules = _RULE.format('"*"', "deny", 998)
        if names := [name for tool in options.tools for name in _TOOLS.get(tool, ())]:
            rules += _RULE.format(json.dumps(names), "ask_user", 999)
        (policy := options.scratch / "policy.toml").write_text(rules)
        variables = {name: program.environment.get(name, "") for name in _DOTENV_VARIABLES}
        if options.shell:
            variables["PATH"] = f"{options.shell.parent}{os.pathsep}{program.environment['PATH']}"
        args = self._with_arguments("--acp", "--approval-mode=default", f"--policy={policy}")
        return Launch(args, variables | _FIXED_VARIABLES)

    def also_reads(self, call: AcpCall, root: Path) -> list[str]:
        """A search's folder, which only its title gives. Gemini CLI lets it be its own history.

        A pattern can imitate those words, so every reading counts, and none narrows the search.
        """
        if call.kind != "search":
            return []
        if call.name == "list_directory":
            return [call.title]
        if call.title.endswith(" across all workspace directories"):
            raise ToolRefused("This search would include the folders in Gemini CLI's own settings.")
        return [call.title[found.end() :] for found in re.finditer(" within ", call.title)]

    def complete(self, call: AcpCall) -> None:
        """Take the tool's name from the call's id, and a command from its title."""
        call.name = call.id.partition("__")[0]
        if call.kind == "execute" and "command" not in call.arguments:
            call.arguments["command"] = call.title
            if folder := re.match(r"\[in (.*?)\]( [(\[]|$)", call.text, re.DOTALL):
                call.arguments["cwd"] = folder[1]
        if call.name == "replace" and call.diffs:
            call.arguments = {"old_string": call.diffs[0].old, "new_string": call.diffs[0].new}

    def command_in(self, script: str) -> str:
        """Unwrap a command from the lines that collect its background processes."""
        wrapped = _WRAPPED_COMMAND.fullmatch(script.strip())
        return wrapped[1] if wrapped else script

    def _includes_other_folders(self, program: AgentExecutable) -> bool:
        home = program.environment.get("GEMINI_CLI_HOME") or Path.home()
        with contextlib.suppress(OSError):
            settings = Path(home, ".gemini/settings.json").read_bytes()  # it may have comments
            if re.search(rb'"includeDirectories"\s*:(?!\s*\[\s*\])', settings):
                return True
        return any(arg.startswith("--include-directories") for arg in self.settings.args)
