from langchain_core.tools import tool as as_tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from scenarios import QUESTION, Forecast, get_weather, headers, report

WEATHER = as_tool(get_weather)


def chat(model, **fields):
    return ChatOpenAI(model=model, default_headers=headers(model), **fields)


def text_stream(model):
    return "".join(chunk.text for chunk in chat(model).stream(QUESTION))


def call_the_tool(chat_model):
    bound = chat_model.bind_tools([WEATHER])
    first = bound.invoke(QUESTION)
    return bound.invoke([QUESTION, first, *map(WEATHER.invoke, first.tool_calls)]).text


def tool(model):
    return call_the_tool(chat(model))


def tool_responses(model):
    return call_the_tool(chat(model, use_responses_api=True))


def typed(model):
    return chat(model).with_structured_output(Forecast).invoke(QUESTION)


def typed_function_calling(model):
    return chat(model).with_structured_output(Forecast, method="function_calling").invoke(QUESTION)


def embed(model):
    # By default it downloads OpenAI's tokenizer, and sends that tokenizer's ids in place of text.
    embeddings = OpenAIEmbeddings(
        model=model, default_headers=headers(model), check_embedding_ctx_length=False
    )
    return embeddings.embed_documents(["one", "three"])


report(text_stream, tool, tool_responses, typed, typed_function_calling, embed)
