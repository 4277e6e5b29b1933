import asyncio
import os

from agents import Agent, ModelSettings, Runner, function_tool
from scenarios import QUESTION, Forecast, get_weather, headers, report

TOOLS = [function_tool(get_weather)]
# The SDK would send its traces to OpenAI.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


def agent(model, **fields):
    settings = ModelSettings(extra_headers=headers(model))
    return Agent("Assistant", model=model, model_settings=settings, **fields)


def text_two_turns(model):
    first = Runner.run_sync(agent(model), QUESTION)
    history = [*first.to_input_list(), {"role": "user", "content": "And tomorrow?"}]
    return Runner.run_sync(agent(model), history).final_output


def text_full_name(model):
    named = agent(model).clone(model=f"openai/{model}/scripted")
    return Runner.run_sync(named, QUESTION).final_output


def tool(model):
    return Runner.run_sync(agent(model, tools=TOOLS), QUESTION).final_output


def tool_stream(model):
    async def run():
        result = Runner.run_streamed(agent(model, tools=TOOLS), QUESTION)
        events = [one.data async for one in result.stream_events() if hasattr(one, "data")]
        return "".join(one.delta for one in events if one.type == "response.output_text.delta")

    return asyncio.get_event_loop().run_until_complete(run())


def typed(model):
    typed_agent = agent(model, output_type=Forecast)
    return Runner.run_sync(typed_agent, QUESTION).final_output


report(text_two_turns, text_full_name, tool, tool_stream, typed)
