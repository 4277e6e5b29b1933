import anthropic
from scenarios import QUESTION, Forecast, get_weather, headers, report

USER = {"role": "user", "content": QUESTION}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def client(model):
    return anthropic.Anthropic(default_headers=headers(model))


def text_of(message):
    return "".join(block.text for block in message.content if block.type == "text")


def text(model):
    messages = client(model).messages
    assert messages.count_tokens(model=model, messages=[USER]).input_tokens > 0
    return text_of(messages.create(model=model, max_tokens=1024, messages=[USER]))


def tool_stream(model):
    history, tools = [USER], [{"name": "get_weather", "input_schema": PARAMETERS}]
    for _ in range(2):
        messages = client(model).messages
        with messages.stream(model=model, max_tokens=1024, messages=history, tools=tools) as stream:
            message = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
            for call in message.content
            if call.type == "tool_use"
        ]
        history.append({"role": "assistant", "content": message.content})
        history.append({"role": "user", "content": results})
    return text_of(message)


def tool_runner(model):
    runner = client(model).beta.messages.tool_runner(
        model=model, max_tokens=1024, messages=[USER], tools=[anthropic.beta_tool(get_weather)]
    )
    return text_of(runner.until_done())


def typed(model):
    messages = client(model).messages
    message = messages.parse(model=model, max_tokens=1024, messages=[USER], output_format=Forecast)
    return message.parsed_output


report(text, tool_stream, tool_runner, typed)
