from pydantic_ai import Agent, Embedder
from scenarios import QUESTION, Forecast, get_weather, headers, report


def agent(provider, model, **fields):
    return Agent(f"{provider}:{model}", model_settings={"extra_headers": headers(model)}, **fields)


def text_two_turns(model):
    assistant = agent("openai", f"{model}/scripted")
    history = assistant.run_sync(QUESTION).all_messages()
    return assistant.run_sync("And tomorrow?", message_history=history).output


def tool_stream(model):
    return agent("openai", model, tools=[get_weather]).run_stream_sync(QUESTION).get_output()


def typed(model):
    return agent("openai", model, output_type=Forecast).run_sync(QUESTION).output


def typed_chat(model):
    return agent("openai-chat", model, output_type=Forecast).run_sync(QUESTION).output


def tool_anthropic(model):
    return agent("anthropic", model, tools=[get_weather]).run_sync(QUESTION).output


def typed_anthropic(model):
    return agent("anthropic", model, output_type=Forecast).run_sync(QUESTION).output


def embed(model):
    embedder = Embedder(f"openai:{model}", settings={"extra_headers": headers(model)})
    return embedder.embed_documents_sync(["one", "three"]).embeddings


report(text_two_turns, tool_stream, typed, typed_chat, tool_anthropic, typed_anthropic, embed)
