"""Translating hooks, which Claude Code and Codex write in the format that Soba takes."""

import itertools
import json
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from soba.config.hook_settings import HookCommand, HookSettings
from soba.config.validation import validate_settings
from soba.config_import.findings import HOOKS, MAX_PROGRAMS, Findings, Origin
from soba.config_import.project_code import hook_runs_project_code
from soba.config_import.variables import provider_key_refusal, referenced_variables
from soba.core.errors import ConfigError

_GUARDS = ("PreToolUse", "UserPromptSubmit", "PermissionRequest")
"""The events whose hooks usually forbid something."""
_IRRELEVANT = ("statusMessage", "commandWindows", "command_windows", "description", "name", "id")


def add_hooks(
    findings: Findings,
    origin: Origin,
    events: Any,
    is_off: Callable[[str, int, int], bool] = lambda *_: False,
) -> None:
    """Translate a `hooks` object. `is_off` takes an event, and a group's and a hook's index."""
    found = list(itertools.islice(_each_hook(findings, origin, events), MAX_PROGRAMS + 1))
    for event, matcher, hook, place, index in findings.array(origin, "hooks", found, HOOKS):
        if is_off(event, place, index):
            findings.omit(origin, _label(event, hook), "It is turned off.")
            continue
        try:
            _add_hook(findings, origin, event, matcher, hook)
        except ConfigError as error:
            findings.omit(origin, _label(event, hook), str(error), restriction=event in _GUARDS)


def _each_hook(
    findings: Findings, origin: Origin, events: Any
) -> Iterator[tuple[str, Any, Any, int, int]]:
    """Yield each hook's event, matcher and content, its group's index, and its index in that."""
    for event, groups in findings.table(origin, "hooks", events, HOOKS).items():
        target = f"{HOOKS}.{event}"
        for place, group in enumerate(findings.array(origin, target, groups, target)):
            what = f"{target}[{place}]"
            if not (isinstance(group, dict) and "hooks" in group):
                findings.fail(origin, what, "It needs a list `hooks`.", target)
                continue
            hooks = findings.array(origin, f"{what}.hooks", group["hooks"], target)
            for index, hook in enumerate(hooks):
                yield event, group.get("matcher") or "", hook, place, index


def hook_name(matcher: str, hook: dict[str, Any]) -> str:
    """What identifies a hook among its event's: when it runs, and what."""
    return json.dumps([matcher, *(hook.get(key) or None for key in ("if", "command", "args"))])


def _add_hook(findings: Findings, origin: Origin, event: str, matcher: Any, written: Any) -> None:
    """Raises ConfigError with the reason why the hook cannot be carried over."""
    if event not in HookSettings.__struct_encode_fields__:
        raise ConfigError("Soba has no such event.")
    if not isinstance(written, dict):
        raise ConfigError("A hook must be an object.")
    given = {
        key: value
        for key, value in written.items()
        if value is not None and value is not False and key not in _IRRELEVANT
    }
    hook = {"type": "command"} | {
        key: value for key, value in given.items() if key in HookCommand.__struct_encode_fields__
    }
    unknown = [key for key in given if key not in hook]
    if "asyncRewake" in unknown:
        raise ConfigError("Soba has no `asyncRewake`, without which it would act differently.")
    if origin.is_repository:
        hook["sandbox"] = True
    settings = {HOOKS: {event: [{"matcher": matcher, "hooks": [hook]}]}}
    [group] = validate_settings(settings, "It is not valid")[0][HOOKS][event]
    matcher, [hook] = group["matcher"], group["hooks"]
    if problem := msgspec.convert(hook, HookCommand).problem:
        raise ConfigError(f"{problem[:1].upper()}{problem[1:]}.")

    cautions = [f"Its `{key}` is dropped, as Soba has no such field." for key in unknown]
    command = _shell_command(hook)
    if origin.is_repository:
        names = referenced_variables(command, in_shell=True)
        if refusal := provider_key_refusal(names, findings.config):
            raise ConfigError(refusal)
        passed = [name for name in names if name in findings.config.settings.command_env]
        cautions += [f"It reads your variable {name}." for name in passed]
        if origin.folder and origin.folder != findings.config.workspace:
            hook = _started_in(origin.folder, hook)
    elif (verdict := hook_runs_project_code(command)) == "yes":
        hook["sandbox"] = True
        cautions.append(
            "It runs a script from the project, which the model can edit. "
            "So it gets the sandbox, and may only deny or ask."
        )
    elif verdict == "maybe" and not hook.get("sandbox"):
        cautions.append(
            "It runs outside the sandbox, and may run the project's code, which the model can "
            'edit. To confine it, add "sandbox": true.'
        )
    value = ({"matcher": matcher} if matcher else {}) | {"hooks": [hook]}
    findings.add(f"{HOOKS}.{event}", hook_name(matcher, hook), value, origin, *cautions)


def _shell_command(hook: dict[str, Any]) -> str:
    """A hook's command line, even if it is given as a program and its `args`."""
    if "args" not in hook:
        return str(hook["command"])
    return shlex.join([hook["command"], *hook["args"]])


def _started_in(folder: Path, hook: dict[str, Any]) -> dict[str, Any]:
    """Make a hook of a folder above the workspace find its scripts there."""
    command, quoted = hook["command"], shlex.quote(str(folder))
    if "args" in hook:
        words = (command, *hook["args"])
        command = shlex.join(word.replace("${CLAUDE_PROJECT_DIR}", str(folder)) for word in words)
    moved = f"cd {quoted} || exit; export CLAUDE_PROJECT_DIR={quoted}; {command}"
    return {key: value for key, value in hook.items() if key != "args"} | {"command": moved}


def _label(event: str, hook: Any) -> str:
    detail = (hook.get("command") or hook.get("type") or "") if isinstance(hook, dict) else hook
    return f"{event} hook {detail}"
