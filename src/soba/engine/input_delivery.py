"""Giving a run the app's files before its model starts: in its folder, or else as attachments."""

import asyncio
import os
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from soba.core.errors import ToolError, without_advice
from soba.core.events import Notice
from soba.core.input_files import INPUT_CALL_PREFIX, InputFile, InputFilesError
from soba.core.markdown import code_span
from soba.core.messages import ToolCall, ToolMessage, UserMessage
from soba.core.planned_input import InputDestination, PlannedInput
from soba.engine.run import FilesNote, Run
from soba.engine.run_environment import RunEnvironment
from soba.engine.tool_pipeline import ToolPipeline

_MAX_RESULT_BYTES = 4000
_MAX_TRIES = 10
_IN_FOLDER = "[Soba: the {} with these files, which are in the workspace.]\n{}"
_NO_LONGER_ATTACHED = (
    "[Soba: the current request came with these files attached, which are no longer shown. "
    "Use `recall` to see their text again.]\n{}"
)


async def deliver_files(
    run: Run, environment: RunEnvironment, pipeline: ToolPipeline, task: UserMessage
) -> UserMessage:
    """Deliver the run's files, queue a note on them, and return `task` with any attached images.

    `pipeline` must not log to the run's conversation, since the model made no such calls. Raises
    InputFilesError.
    """
    files, notes, reminder = run.inputs.files, [], ""
    if folder := environment.input_destination():
        has_acted = run.has_acted
        try:
            paths = await _write_all(run, folder, pipeline)
        finally:
            # Nothing was overwritten, and the model has done nothing: the run may still move.
            run.has_acted = has_acted
        listing = _listing(files, paths)
        notes.append(_IN_FOLDER.format("next request comes", listing))
        reminder = _IN_FOLDER.format("current request came", listing)
    if not (folder and environment.model_can_read_files()):
        from soba.engine.attached_files import attach

        try:
            text, images = await attach(files, environment.runtime, environment.permissions)
        except InputFilesError as error:
            if not folder:
                message = f"This run cannot write files, and they cannot be attached. {error}"
                raise InputFilesError(message) from None
            # The app's own tools may be what reads them.
            message = f"The model has no tool to read files, and they cannot be attached. {error}"
            run.emit(Notice(code=InputFilesError.code, message=message, level="warning"))
        else:
            notes.append(text)
            names = _listing(files, [file.name for file in files])
            reminder = f"{reminder}\n\n{_NO_LONGER_ATTACHED.format(names)}".lstrip()
            task = replace(task, images=(*task.images, *images))
    run.files_note = FilesNote(run.mask("\n\n".join(notes)), run.mask(reminder))
    environment.conversation.notes.append(run.files_note.text)
    return task


async def _write_all(run: Run, folder: InputDestination, pipeline: ToolPipeline) -> list[str]:
    try:
        for file in run.inputs.files:  # first, so that one bad name leaves no other file behind
            folder.check(file.name)
        paths = []
        for file in run.inputs.files:
            paths.append(path := await _write(file, folder, pipeline))
            if path != file.name:
                message = f"The run's file {file.name} is at {path}."
                run.emit(Notice(code="input_renamed", message=message))
    except (ToolError, OSError) as error:
        reason = without_advice(str(error))
        raise InputFilesError(f"The file {file.name} was not written. {reason}") from None
    return paths


async def _write(file: InputFile, folder: InputDestination, pipeline: ToolPipeline) -> str:
    """Write one file, and return its path. Raises ToolError or OSError."""
    for _ in range(_MAX_TRIES):
        async with folder.plan(file) as plan:
            if not plan.tool:
                return plan.path
            message = await _call(plan, file.size, pipeline)
        if not message.is_error:
            # A hook may have chosen another path.
            return message.effect.changed[0] if message.effect else plan.path
        if not plan.was_taken():
            break
    raise ToolError(message.text)


async def _call(plan: PlannedInput, size: int, pipeline: ToolPipeline) -> ToolMessage:
    assert plan.tool
    shown = {"path": plan.path, "size": size}
    call_id = INPUT_CALL_PREFIX + os.urandom(8).hex()
    call = ToolCall(call_id, plan.tool.spec.name, msgspec.json.encode(shown).decode())
    pipeline.announce(call, shown)
    result = None
    try:
        # A listener may have cancelled the run on seeing the call, which must then not begin.
        await asyncio.sleep(0)
        result = await pipeline.execute(call_id, plan.tool, plan.arguments, _MAX_RESULT_BYTES)
    finally:
        result = result or pipeline.interrupted_result(call_id)
        message = pipeline.finish(call_id, result, _MAX_RESULT_BYTES)
    return message


def _listing(files: Sequence[InputFile], paths: Sequence[str]) -> str:
    lines = []
    for file, path in zip(files, paths, strict=True):
        line = f"- {code_span(path)}"
        if path != file.name:
            name = code_span(file.name)
            line += f" is what the request calls {name}. Use it, and no other file of that name."
        lines.append(line)
    return "\n".join(lines)
