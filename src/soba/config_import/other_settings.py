"""The reasons why the other agents' remaining settings and folders are not carried over."""

from typing import Any

from soba.config_import.findings import SKILLS, Findings, Origin
from soba.config_import.source_files import SourceFiles

_MODEL = "An import does not choose a model or a provider. See: soba provider --help"
_MODE = "An import never sets the permission mode. See: soba config set permissions MODE"
_PLUGINS = "Soba has no plugins, so their commands, skills, hooks and servers are left out."
_VARIABLES = "Soba sets no variables. Export them, and name those for commands in `commandEnv`."
_SANDBOX = "Soba has a sandbox of its own. See `denyPaths` and `network.allow`."
_AGENTS = "Soba loads Markdown sub-agents from agents/ in its home, and from .claude/agents."
_REASONS = {
    **dict.fromkeys(("model", "effortLevel", "apiKeyHelper", "model_provider"), _MODEL),
    **dict.fromkeys(("model_providers", "model_reasoning_effort"), _MODEL),
    **dict.fromkeys(("permissions.defaultMode", "approval_policy", "sandbox_mode"), _MODE),
    **dict.fromkeys(("plugins", "enabledPlugins", "extraKnownMarketplaces"), _PLUGINS),
    **dict.fromkeys(("env", "shell_environment_policy"), _VARIABLES),
    **dict.fromkeys(("sandbox", "sandbox_workspace_write", "permissions"), _SANDBOX),
    **dict.fromkeys(("agents", "agent"), _AGENTS),
    "permissions.additionalDirectories": "An import opens no folder. Start Soba with --add-dir.",
    "notify": "Its program takes an argument, where a `Notification` hook takes standard input.",
    "developer_instructions": "Put this text in an AGENTS.md.",
    "output-styles": "Soba has no output styles. Put the text in your AGENTS.md.",
    "skills": "Soba loads a repository's skills from .agents/skills. Move them there.",
    "prompts": "Soba loads a repository's commands from .soba/commands. Move them there.",
}
_RESTRICTIONS = ("allowedMcpServers", "ignorePatterns", "permissions", "skillOverrides")
_STRICT_MODES = ("plan", "default", "dontAsk", "untrusted", "read-only")


def omit_setting(findings: Findings, origin: Origin, key: str, value: Any) -> None:
    """List a setting by its name alone, as its value may be a secret."""
    reason = _REASONS.get(key, "Soba has no such setting.")
    restriction = (
        key in _RESTRICTIONS
        or (reason == _MODE and value in _STRICT_MODES)
        or (key == "sandbox" and any(word in str(value) for word in ("deny", "denied")))
    )
    findings.omit(origin, key, reason, restriction=restriction)


def omit_folder(findings: Findings, files: SourceFiles, origin: Origin) -> None:
    """List what is in a folder that Soba has no use for."""
    names = files.names(origin, SKILLS)
    if names and origin.path.name == "plugins":  # its entries are caches and indexes
        names = [""]
    for name in names:
        findings.omit(origin, name, _REASONS[origin.path.name])
