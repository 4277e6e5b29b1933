"""Deciding whether a pipeline that exited with 0 had a stage that failed."""

import re
import signal

from msgspec import Struct

from soba.policy.check_commands import is_search, only_looks, pipe_may_hide_failure
from soba.policy.shell_parser import Words
from soba.policy.shell_structure import Pipeline
from soba.tools.shell.stage_probe import StageProbe

_KILLED_BY_SIGPIPE = 128 + signal.SIGPIPE
_PYTHON_COULD_NOT_FLUSH = 120
_XARGS_COMMAND_FAILED = 123
_DEFAULT_HEAD_LINES = 10
_BROKEN_PIPE = r"(?i)broken ?pipe|\bEPIPE\b|\bSIGPIPE\b"
_FAILURE = r"(?i)(?<!\b0 )\bfail(?:ed|ures?|ing)?\b(?![:=] ?0)"
_ERROR = r"(?i)(?<!\b0 )(?:error\b|\berrors\b)"


class PipelineVerdict(Struct, frozen=True):
    """What the stages before a pipeline's last add to its exit code of 0."""

    exit_code: int = 0
    """That of the last stage that failed."""
    uncertain: bool = False
    """Whether a stage may have failed, although none is known to have."""
    notes: tuple[str, ...] = ()
    """Sentences for the model."""
    stages_known: bool = False
    """Whether every stage is known to have either succeeded or failed."""


def judge_pipeline(probe: StageProbe, sample: str, lines_printed: int) -> PipelineVerdict:
    """Find the stages that failed. One that its reader cut off, or that found nothing, has not.

    `sample` is the two ends of the command's output.
    """
    stages = probe.stages()
    uncertain = pipe_may_hide_failure(probe.command, final_stages_known=stages is not None)
    pipeline, codes = stages or ((), [])
    exit_code, notes, known = 0, [], stages is not None
    for index, (words, code) in enumerate(zip(pipeline, codes, strict=True)):
        if not code or (is_search(words) and code in (1, _XARGS_COMMAND_FAILED)):
            continue
        failed = _has_failed(words, code, pipeline[index + 1 :], sample, lines_printed)
        stage = f"stage {index + 1} of the pipeline" + (f" (`{words[0][:40]}`)" if words[0] else "")
        if failed:
            exit_code = code
            notes.append(f"Exit code {code} from {stage}, although the last stage gave 0.")
        elif failed is None:
            uncertain, known = True, False
            notes.append(
                f"Exit code {code} from {stage}, which either failed or was cut off by a later "
                "stage. To find out, use `tail`."
            )
    return PipelineVerdict(exit_code, uncertain and not exit_code, tuple(notes), known)


def _has_failed(
    words: Words, code: int, readers: Pipeline, sample: str, lines_printed: int
) -> bool | None:
    """Whether a stage with a non-zero exit code failed, or None if there is no telling.

    A program that ignores SIGPIPE exits with a code of its own when its reader leaves: pytest gives
    1 for that, silently, as it does for a failed test. Only the output can tell the two apart.
    """
    if code != _KILLED_BY_SIGPIPE and not any(map(_can_stop_early, readers)):
        return True
    lines = sample.splitlines()
    others = "\n".join(line for line in lines if not re.search(_BROKEN_PIPE, line))
    cut_off = code in (_KILLED_BY_SIGPIPE, _PYTHON_COULD_NOT_FLUSH) or any(
        re.search(_BROKEN_PIPE, line) for line in lines
    )
    if not cut_off and _head_read_everything(readers, lines_printed):
        return True
    if only_looks(words):  # its output is some file's text, and says nothing about itself
        return False if cut_off else None
    if re.search(_FAILURE, others):
        return None if cut_off else True
    if cut_off:
        return False
    return True if re.search(_ERROR, others) else None


def _head_read_everything(readers: Pipeline, lines_printed: int) -> bool:
    """Whether the only stage that can stop early is a final `head` that ran out of lines."""
    *earlier, last = readers
    if last[0] != "head" or any(map(_can_stop_early, earlier)):
        return False
    count = re.fullmatch(r"(?:(?:-n ?|-|--lines[= ])(\d{1,9}))?", " ".join(map(str, last[1:])))
    return count is not None and lines_printed < int(count[1] or _DEFAULT_HEAD_LINES)


def _can_stop_early(words: Words) -> bool:
    """Whether a stage may exit before its input ends."""
    arguments = " ".join(word or "" for word in words[1:])
    if is_search(words):
        return bool(re.search(r"(?:^| )(?:-[a-zA-Z]*[qml]|--quiet|--max-count)", arguments))
    if words[0] in ("sed", "awk"):
        return bool(re.search(r"(?<![a-zA-Z])(?:[qQ]|exit)\b", arguments))
    return words[0] in ("head", "read", "true", ":")
