"""Finding the user's own instructions, commands and skills in the other agents' folders."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from soba.config.home import SKILL_FILE
from soba.config_import.findings import COMMANDS, INSTRUCTIONS, SKILLS, Findings, Origin
from soba.config_import.home_files import MAX_SKILL_BYTES, SkillFolder, walk_files
from soba.config_import.locations import claude_home, codex_home, short_path
from soba.config_import.source_files import SourceFiles, decode_text
from soba.core.errors import ConfigError
from soba.system.files import resolve_path

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", re.DOTALL)
_CODE_OR_IMPORT = re.compile(
    r"^ {0,3}(?P<fence>```|~~~).*?(?:^ {0,3}(?P=fence)|\Z)|`[^`\n]*`"
    r"|(?<!\S)(?P<lead>[*_\[>]*+@)(?P<path>(?:\\ |[^\s`<\]#])++)",
    re.DOTALL | re.MULTILINE,
)
_TRAILING_PUNCTUATION = ".,;:!?)*_\"'"
_NOT_COPIED = (".git", "__pycache__", ".DS_Store")


def read_personal_files(findings: Findings, files: SourceFiles, *, only_new_skills: bool) -> None:
    """Add them all. With `only_new_skills`, the skills that Soba has by name are not looked at."""
    claude, codex = claude_home(), codex_home()
    _add_instructions(findings, files, claude / "CLAUDE.md")
    for path in _markdown_files(findings, files, claude / "rules", INSTRUCTIONS):
        _add_instructions(findings, files, path, is_rule=True)
    if not _add_instructions(findings, files, codex / "AGENTS.override.md"):
        _add_instructions(findings, files, codex / "AGENTS.md")
    for folder in (claude / "commands", codex / "prompts"):
        for path in _markdown_files(findings, files, folder, COMMANDS):
            _add_command(findings, files, path, str(path.relative_to(folder)))
    own = findings.config.home.config / SKILLS
    for folder in (claude / "skills", codex / "skills"):
        for name in files.names(Origin(folder), SKILLS):
            if not (only_new_skills and os.path.lexists(own / name)):
                _add_skill(findings, files, Origin(folder / name))


def _markdown_files(
    findings: Findings, files: SourceFiles, folder: Path, target: str
) -> Iterator[Path]:
    try:
        if os.path.lexists(folder):
            files.resolve(Origin(folder))
            yield from [path for path in walk_files(folder, _NOT_COPIED) if path.suffix == ".md"]
    except (OSError, ConfigError) as error:
        findings.fail(Origin(folder), "", _explain(error), target)


def _add_instructions(
    findings: Findings, files: SourceFiles, path: Path, *, is_rule: bool = False
) -> bool:
    """Add a file of instructions, and return whether it has any."""
    origin = Origin(path)
    if resolve_path(path) == resolve_path(findings.config.home.instructions_file):
        findings.read.add(path)
        return True
    text = files.parse(origin, decode_text, INSTRUCTIONS) or ""
    if is_rule and (found := _FRONT_MATTER.match(text)):
        if re.search(r"(?m)^paths\s*:", found[1] or ""):
            reason = "It is only for some paths, and your own instructions always apply."
            findings.omit(origin, "", reason)
            return False
        text = text[found.end() :]
    if not text.strip():
        return False
    text, moved = _with_absolute_imports(text.strip("\n").rstrip(), path)
    cautions = (f"It imports {name}, which stays where it is." for name in dict.fromkeys(moved))
    if all(item.value != text for item in findings.items if item.target == INSTRUCTIONS):
        findings.add(INSTRUCTIONS, short_path(path), text, origin, *cautions)
    return True


def _with_absolute_imports(text: str, file: Path) -> tuple[str, list[str]]:
    """Respell each relative `@path` that names a file, and list the new paths."""
    moved = []

    def respell(found: re.Match[str]) -> str:
        written = (found["path"] or "").rstrip(_TRAILING_PUNCTUATION)
        if not written or written.startswith(("/", "~")):
            return found[0]
        for folder in (resolve_path(file).parent, file.parent):
            if os.path.isfile(path := folder / written.replace("\\ ", " ")):
                moved.append(short_path(Path(os.path.normpath(path))).replace(" ", "\\ "))
                return f"{found['lead']}{moved[-1]}{found['path'][len(written) :]}"
        return found[0]

    return _CODE_OR_IMPORT.sub(respell, text), moved


def _add_command(findings: Findings, files: SourceFiles, path: Path, name: str) -> None:
    origin = Origin(path)
    if resolve_path(path) == resolve_path(findings.config.home.commands / name):
        findings.read.add(path)
        return
    if _is_disabled(findings, path.stem):
        findings.omit(origin, "", "It is turned off, or only partly on.")
    elif (data := files.parse(origin, _require_text, COMMANDS)) is not None:
        findings.add(COMMANDS, name, data, origin)


def _require_text(data: bytes) -> bytes:
    decode_text(data)
    return data


def _add_skill(findings: Findings, files: SourceFiles, origin: Origin) -> None:
    folder, name = origin.path, origin.path.name
    loaded = (findings.config.home.config / SKILLS / name, Path("~/.agents/skills", name))
    if resolve_path(folder) in map(resolve_path, loaded):
        return
    if _is_disabled(findings, name):
        findings.omit(origin, "", "It is turned off, or only partly on.")
        return
    if not os.path.isfile(folder / SKILL_FILE):
        findings.omit(origin, "", f"It is not a folder with a {SKILL_FILE}.")
        return
    if (text := files.parse(Origin(folder / SKILL_FILE), decode_text, SKILLS)) is None:
        return
    contents, cautions = {}, []
    try:
        for path in walk_files(folder, _NOT_COPIED):
            inner = str(path.relative_to(folder))
            try:
                target = files.resolve(Origin(path))
                if not (os.path.isfile(target) and os.access(target, os.R_OK)):
                    raise ConfigError("It is not a regular file that can be read.")
                contents[inner] = target
            except ConfigError as error:
                cautions.append(f"Its {inner} is left out. {error}")
        if sum(map(os.path.getsize, contents.values())) > MAX_SKILL_BYTES:
            raise ConfigError(f"It is over {MAX_SKILL_BYTES >> 20} MiB, the limit.")
    except (OSError, ConfigError) as error:
        findings.fail(origin, "", _explain(error), SKILLS)
        return
    if re.search(r"\.(claude|codex)/skills/", text):
        cautions.append("It names its old folder, which the sandbox hides. Correct the copy.")
    findings.add(SKILLS, name, SkillFolder(contents), origin, *cautions)


def _is_disabled(findings: Findings, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in findings.disabled_skills)


def _explain(error: OSError | ConfigError) -> str:
    return f"It cannot be read: {error.strerror}." if isinstance(error, OSError) else str(error)
