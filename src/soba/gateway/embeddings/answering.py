"""Answering an embeddings request, a batch of inputs at a time."""

from collections.abc import Iterator

from msgspec.structs import asdict

from soba.config.presets import built_in_id
from soba.config.provider_traits import traits_for
from soba.core.accounting import estimate_tokens
from soba.core.errors import ModelError
from soba.gateway.completion_cost import EmbeddedTokens
from soba.gateway.embeddings.checking import EmbeddingsRequest, Input, input_size
from soba.gateway.embeddings.provider_requests import request_vectors
from soba.gateway.embeddings.vectors import FLOAT_BYTES, VectorBatch
from soba.gateway.inbound_request import InboundRequest, InvalidRequest, parse_body
from soba.gateway.model_call import Documents, ModelCall
from soba.models import error_wordings
from soba.models.errors import ProviderError
from soba.models.model_info import find_embedding_definition
from soba.models.profiles import find_profile
from soba.runtimes.model_runtime import ModelRuntime

_BATCH_INPUTS = 64
"""At the most dimensions, their vectors take a third of what the relay holds for an app."""
_BATCH_SIZE = 250_000
"""In bytes or token ids. OpenAI takes 300,000 tokens in one request."""


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield a `VectorBatch` for each request to the provider. Raises ModelError."""
    fields, runtime, used = parse_body(request.body, EmbeddingsRequest), call.runtime, call.used
    _check_inputs(call, fields.inputs)
    definition = find_embedding_definition(runtime.endpoint, runtime.model)
    most = min(_BATCH_INPUTS, (definition and definition.batch_size) or _BATCH_INPUTS)
    used.embedded = embedded = EmbeddedTokens()
    for start, inputs in _batches(fields.inputs, most):
        used.input_tokens = sum(map(_estimated_tokens, inputs))
        batch = await _embed(call, start, inputs, fields.dimensions)
        if batch.tokens:
            embedded.reported += batch.tokens
        else:
            embedded.estimated += used.input_tokens
        used.input_tokens = 0
        _check_dimensions(batch, fields.dimensions)
        yield asdict(batch), False


def _check_inputs(call: ModelCall, inputs: list[Input]) -> None:
    """Refuse what the provider would answer with vectors that look right and are not."""
    runtime = call.runtime
    if not isinstance(inputs[0], str):
        if not _accepts_token_ids(runtime):
            raise InvalidRequest(
                f"`input` holds token ids, which mean something else to {call.model_name} than to "
                "OpenAI's models. Send text. In LangChain, pass check_embedding_ctx_length=False "
                "to OpenAIEmbeddings."
            )
    elif _refuses_long_input(runtime):
        return
    if runtime.info.assumed:
        return
    window = runtime.info.context_window
    for index, one in enumerate(inputs):
        if (tokens := _estimated_tokens(one)) > window:
            raise ModelError(
                "overflow",
                f"`input[{index}]` has about {tokens:,} tokens, and {call.model_name} takes "
                f"{window:,}. Split it into shorter texts.",
            )


def _accepts_token_ids(runtime: ModelRuntime) -> bool:
    """Whether the model is known to be OpenAI's. Other servers reuse its models' names."""
    provider = runtime.endpoint.provider
    definition = find_embedding_definition(runtime.endpoint, runtime.model)
    if definition and definition.accepts_token_ids is not None:
        return definition.accepts_token_ids
    if provider.cloud == "azure":
        profile = find_profile("openai", runtime.model)
        return bool(profile and profile.pricing)  # only OpenAI's own profile has its price
    return built_in_id(provider) == "openai" and runtime.connection.is_vendor_url


def _refuses_long_input(runtime: ModelRuntime) -> bool:
    traits = traits_for(runtime.endpoint.provider)
    return traits.refuses_long_embedding_input or _accepts_token_ids(runtime)


def _estimated_tokens(one: Input) -> int:
    return estimate_tokens(input_size(one)) if isinstance(one, str) else len(one)


def _batches(inputs: list[Input], most: int) -> Iterator[tuple[int, list[Input]]]:
    """Yield runs of at most `most` inputs, each with the index of its first."""
    start = total = 0
    for index, size in enumerate(map(input_size, inputs)):
        if index > start and (index - start == most or total + size > _BATCH_SIZE):
            yield start, inputs[start:index]
            start, total = index, 0
        total += size
    yield start, inputs[start:]


async def _embed(
    call: ModelCall, start: int, inputs: list[Input], dimensions: int | None
) -> VectorBatch:
    try:
        return await request_vectors(call, inputs, dimensions)
    except ProviderError as error:
        is_too_long = error.code in ("rejected", "server") and error.says(
            error_wordings.EMBEDDING_OVERFLOW
        )
        if not (is_too_long or error.code == "overflow"):
            raise
        which = f"`input[{start}]`"
        if len(inputs) > 1:
            which = f"One of {which} to `input[{start + len(inputs) - 1}]`"
        # Without its cause, whose status may be a 500 that clients would retry.
        raise ModelError(
            "overflow",
            f"{which} is too long for {call.model_name}. Split it into shorter texts. ({error})",
        ) from None


def _check_dimensions(batch: VectorBatch, wanted: int | None) -> None:
    """Some servers ignore `dimensions`, and Ollama does if it is more than the model has."""
    given = len(batch.vectors[0]) // FLOAT_BYTES
    if wanted and given != wanted:
        raise InvalidRequest(
            f"{batch.model} gave {given:,} dimensions when asked for {wanted:,}. "
            "Leave `dimensions` out."
        )
