"""Asking a run's model for JSON, validating each answer, and sending the errors back."""

import asyncio
import re
import sys
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.events import Notice
from soba.core.formatting import one_line
from soba.core.markdown import code_block
from soba.core.messages import UserMessage
from soba.core.output_spec import INVALID_OUTPUT, OutputSpec
from soba.core.results import Result
from soba.engine.output.answer_json import read_json
from soba.engine.output.conversion import convert_output
from soba.engine.output.native_schema import ReducedSchema
from soba.engine.output.schema_errors import schema_errors
from soba.engine.output.schema_process import (
    SchemaTooCostly,
    check_foreign_schema,
    schema_errors_in_child,
)
from soba.engine.run import OutputRequest, Run, RunOutcome, stopped
from soba.engine.run_context import RunContext

MAX_RETRIES = 2
_COMPLETED = RunOutcome("completed")
_INSTRUCTION = (
    "[A program reads your final answer to this request. Do the work first, with tools if you need "
    "them. Then answer with only a JSON value that meets this JSON Schema, and no other text. "
    "This does not apply to later requests.]"
)
_CORRECT_IT = "[Answer again with only the corrected JSON, in full. Do not repeat the work.]"
_AGENT_REFUSAL = r"json.schema|output.?schema|text\.format|response_format|input_schema"


class OutputValidator:
    """Holds one run's model to the run's output schema, and keeps the valid answer."""

    def __init__(self, spec: OutputSpec, run: Run) -> None:
        self._spec = spec
        self._run = run
        self._schema_text = msgspec.json.encode(spec.schema).decode()
        self._failures = 0
        self._plain: Any = None
        self._converted: Any = None
        text = run.mask(f"{_INSTRUCTION}\n{code_block(self._schema_text, 'json')}")
        # `from_hook` keeps it with its task at a compaction and in a hand-off.
        self._request = run.output_request = OutputRequest(
            UserMessage(text, "soba", from_hook=True)
        )

    async def prepare(self) -> None:
        """Make the schema's forms for providers. Raises ConfigError if it is a bad one."""
        if not self._spec.is_local:
            await check_foreign_schema(self._spec.schema)
        self._reduced = await asyncio.to_thread(ReducedSchema, self._spec.schema)
        if not self._run.secrets.found_in(self._schema_text):
            self._request.native = await asyncio.to_thread(self._reduced.native)

    def drop_native_schema(self, error: ModelError) -> bool:
        """If an agent has failed over the schema, go on without it, and say whether that is so."""
        is_refused = error.code == "runtime" and re.search(_AGENT_REFUSAL, str(error), re.I)
        if not (is_refused and self._request.native):
            return False
        self._request.native = None
        message = f"The output schema was refused, so it is only asked for in words. {error}"
        self._run.emit(Notice(code="output_format", message=message, level="warning"))
        return True

    async def after_answer(self, context: RunContext) -> RunOutcome | None:
        """Validate the answer, and return the outcome, or None if the model is to try again."""
        answer, self._run.answer = self._run.answer, ""
        try:
            self._plain = await self._valid_json(answer)
            self._converted = convert_output(self._spec, self._plain)
        except SchemaTooCostly as error:
            return stopped("failed", INVALID_OUTPUT, str(error))
        except ValueError as error:
            return await self._handle_failure(context, self._run.mask(str(error)))
        self._failures = 0  # a check or a message may yet call for another answer
        return _COMPLETED

    def with_output(self, result: Result, *, converted: bool) -> Result:
        """`result` with the answer, as JSON or as the app's type, if the run has completed."""
        if result.status != "completed":
            return result
        text = "null" if self._plain is None else self._run.mask(result.text)
        return replace(result, text=text, output=self._converted if converted else self._plain)

    async def _valid_json(self, answer: str) -> Any:
        value = await asyncio.to_thread(
            lambda: self._reduced.restore(read_json(answer, self._run.mask))
        )
        # A bundled app has no interpreter to start.
        may_backtrack = '"pattern' in self._schema_text and not getattr(sys, "frozen", False)
        if may_backtrack or not self._spec.is_local:
            errors = await schema_errors_in_child(self._spec.schema, value)
        else:
            errors = schema_errors(self._spec.schema, value)
        if errors:
            raise ValueError("\n".join(errors))
        return value

    async def _handle_failure(self, context: RunContext, errors: str) -> RunOutcome | None:
        self._failures += 1
        summary = one_line("; ".join(errors.splitlines()), 1000)
        if self._failures > MAX_RETRIES:
            message = f"The model gave no valid output in {self._failures} attempts. {summary}"
            return stopped("failed", INVALID_OUTPUT, message)
        if outcome := await context.limit_before_restart():
            message = f"The answer is not valid output. {summary}"
            self._run.emit(Notice(code=INVALID_OUTPUT, message=message, level="warning"))
            return outcome
        context.keep_output_instruction()
        lines = ["[Your answer is not valid. The errors:]", code_block(errors), _CORRECT_IT]
        self._request.correction = UserMessage("\n".join(lines), author="soba")
        context.conversation.add(self._request.correction)
        message = f"The answer is not valid output, so the model is asked again. {summary}"
        self._run.emit(Notice(code=INVALID_OUTPUT, message=message, level="warning"))
        return None
