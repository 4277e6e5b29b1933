"""How providers word each kind of error, as regular expressions for a body in lower case.

None is compiled here: that would slow every start, and most runs meet no error.
"""


def _any(*patterns: str) -> str:
    return "|".join(patterns)


OUTPUT_FIELD = r"max_(?:completion_|output_|new_)?tokens|maxoutputtokens"

OVERFLOW = _any(
    r"context[_ ](length|window|size|limit)[_ ](has been |was )?exceeded|exceed_context_size",
    r"(exceed(s|ed)?|(longer|greater|larger) than) (the |this |your )?(model'?s? )?"
    r"(available |max(imum)? |allowed )*(context|model length|max_model_len|token limit)",
    r"maximum (context|prompt) length is|maximum allowed input length|configured context size is",
    r"(prompt|input|conversation) (is )?too long|prompt exceeds max length|request_too_large",
    r"(input|prompt) token count.{0,40}exceeds the (maximum|limit)",
    r"input tokens exceed the configured limit|maximum number of input tokens|too many input tok",
    r"range of input length should be|reduce the length of the (messages|input)",
    r"context window exceeds limit|too large for model with \d+ maximum context length",
    r"tokens\W{1,5}(\+|and)\W{1,5}max_(new_)?tokens\W{1,5}(parameter )?must",
    r"input token count (\+|and) max_tokens|too many tokens(?!,| per)",
    r"max_tokens must be at least 1, got -",  # vLLM, after subtracting the prompt from the window
    r"when context (the )?overflows|reached context length of|too many total text bytes",
    r"input length \(?\d+( tokens)?\)? exceeds|超过最大长度|prompt ?超长",
    # One message, or the list of them, is over a limit of its own.
    r"'(messages|input)(\[\d+\]\.(content|output|arguments))?': (string|array) too long",
)
EMBEDDING_OVERFLOW = _any(
    r"is too large to process|input is larger than the max context",  # llama.cpp, as a 500
    r"maximum input length is|must have less than \d+ (tokens|characters)|exceeding max \d+ tok",
)
WINDOW_SIZE = (
    r'(?:maximum (?:context|prompt) length is|"n_ctx":|tokens >|token limit:|while limit is'
    r"|input length should be \[1,|(?:context|allowed input|model) length (?:of(?: only)?|\()"
    r"|exceeds the limit of|configured limit of|too large for model with|context size is"
    r"|number of tokens allowed \(|max_new_tokens\W+must (?:be <=|not exceed))"
    r" ?(\d{4,8}|\d{1,3}(?:,\d{3}){1,2})\b"
)
OUTPUT_LIMIT = _any(
    rf"({OUTPUT_FIELD})\b.{{0,60}}(too large|exceed|greater than|less than|at most|must be <=)",
    rf"range of ({OUTPUT_FIELD})|invalid ({OUTPUT_FIELD}) value|maxoutputtokens value of",
    r"maximum allowed number of output tokens|maximum tokens you requested exceed",
)
MENTIONS_INPUT = r"input(?! should)|prompt|messages"
QUOTA_SPENT = _any(
    r"insufficient_quota|exceeded_current_quota_error|enforced_spend_limit_reached|arrearage",
    r"credit balance is too low|insufficient (balance|credits)|billing_(error|disabled|hard_limit)",
    r"reached your specified (workspace )?api usage limits|usage_limit_reached|usage_not_included",
    r"used all available credits|run out of credits|doesn't have any credits|key limit exceeded",
    r"spend_limit_exceeded|blocked_api_access|budget_exceeded",
    # Gemini names a short wait even for a day's quota, or for one that the account lacks.
    r"perday|quota exceeded for metric: \S+ limit: 0\b",
    r'"code":"?(1113|1304|1308|1309|1310)\b',  # Z.ai
)
DAILY_LIMIT = r"per[ -]day|daily (quota|limit)"
THROTTLED = _any(
    r"rate.?limit|too many (concurrent )?requests|too many tokens(,| per)|throttl",
    r"resource_exhausted|servicequotaexceeded",
)
BAD_CREDENTIALS = _any(
    r"authentication_error|invalid_api_key|api_key_invalid|api key (not valid|expired)",
    r"incorrect api key|permission_error|unauthenticated",
    r"expiredtoken|unrecognizedclientexception|accessdeniedexception",
)
NO_SUCH_MODEL = _any(
    r"model_not_found|model_not_available|model_decommissioned|deploymentnotfound|unknown_model",
    r'"invalid_model"|invalid model:|model not (found|exist)|is not a valid model id',
    r"model identifier is invalid|on-demand throughput|don't have access to the model",
    r'"not_found_error"|resourcenotfoundexception',
    r'"code":"?(1211|1311)\b',  # Z.ai
)
REFUSED = _any(
    r'"(bio_policy|cyber_policy|content_filter)"|policy_?violation|data_?inspection_?failed',
    r"content management policy|violating our usage polic|content exists risk",
    r"requires moderation|content violates usage guidelines|blocked by content filtering",
    r'"code":"?1301\b',  # Z.ai
)
UNREADABLE_CALL = _any(
    r"tool_use_failed|output_parse_failed|failed to call a function|tool call validation failed",
    r"error parsing tool call|model produced invalid sequence",
)
TRANSIENT = r"overloaded|temporarily unavailable|model(stream)?errorexception"
PERMANENT = _any(
    r"jinja exception|requires --jinja|template_?error|requires more system memory",
)
INVALID_IN_STREAM = r'invalid_|validationexception|data_residency_mismatch|"code":"\w*image'

ROLE_ORDER = _any(
    r"unexpected role \W*\w+\W* after role|expected last role|invalid_request_message_order",
    r"(roles|messages?(\(s\))?) (must|should) alternate|successive user or assistant messages",
)
# A cache marker or an image turns a message's content from a string into a list.
CONTENT_AS_LIST = r"content\b.{0,40}(must|should) be a (valid )?string"
CACHE_MARKERS = rf"cache_control|prompt caching|{CONTENT_AS_LIST}"
CALL_ID_FORM = _any(
    r"tool call ids? (was .{0,200} but must be|should be alphanumeric)",
    r"(tool_calls\W{1,3}\d+\W{1,3}id|call_id|tool_?use\W?id)\W{1,6}"
    r"(string too long|string should|failed to satisfy)",
)
_UNWANTED = r"(unsupported|not permitted|not allowed|unknown (field|param)|unrecognized)"
RETURNED_REASONING = _any(
    rf"((messages|assistant)\b.{{0,80}}\breasoning|reasoning_(content|details))\b.{{0,40}}{_UNWANTED}",
    rf"{_UNWANTED}.{{0,40}}reasoning_(content|details)",
    r"without its required|item with id .{0,100} not found|duplicate item found",
)
TOOL_DEFINITION = _any(
    r"invalid_function_parameters|invalid (json )?schema for (function|tool)",
    r"invalid (function|tool) (parameters? )?schema|function_?declarations?\b",
    r"(?<!\w)(tools|functions)\W{1,3}(\d+\W.{0,40}|function\.)(schema|parameters|name|description)",
    r"json schema conversion failed|tool \d+ function has invalid",
)
NAMES_A_SETTING = _any(
    r"(unknown|unsupported|unrecognized|invalid|unexpected) (request |keyword )?"
    r"(param(eter)?|argument|field|name|value)s?( supplied:| for|:)? "
    r"(['`]|\\?\"|(?<=: )(?=\w+\"|\w+$))(?!messages|input|prompt)",
    r'"param":"(?!messages|input|prompt|max_|")',
    r"\b(temperature|top_p|tool_choice|stream_options|reasoning_effort|anthropic-[a-z]+)\b",
    r"(does not|doesn't) support|not supported|unsupported|not permitted",
)
