import json

import openai
from scenarios import QUESTION, Forecast, get_weather, headers, report

USER = {"role": "user", "content": QUESTION}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "parameters": PARAMETERS}


def client(model):
    return openai.OpenAI(default_headers=headers(model))


def text_chat(model):
    completion = client(model).chat.completions.create(model=model, messages=[USER])
    return completion.choices[0].message.content


def tool_chat_stream(model):
    history, tools = [USER], [{"type": "function", "function": FUNCTION}]
    for _ in range(2):
        chat = client(model).chat.completions
        with chat.stream(model=model, messages=history, tools=tools) as stream:
            history.append(message := stream.get_final_completion().choices[0].message)
        for call in message.tool_calls or ():
            result = get_weather(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def typed_chat(model):
    chat = client(model).chat.completions
    completion = chat.parse(model=model, messages=[USER], response_format=Forecast)
    return completion.choices[0].message.parsed


def text_responses(model):
    return client(model).responses.create(model=model, input=QUESTION).output_text


def tool_responses_stream(model):
    history, tools = [USER], [{"type": "function", **FUNCTION}]
    for _ in range(2):
        with client(model).responses.stream(model=model, input=history, tools=tools) as stream:
            response = stream.get_final_response()
        history += response.output
        for call in response.output:
            if call.type == "function_call":
                output = {
                    "call_id": call.call_id,
                    "output": get_weather(**json.loads(call.arguments)),
                }
                history.append({"type": "function_call_output", **output})
    return response.output_text


def typed_responses(model):
    responses = client(model).responses
    return responses.parse(model=model, input=QUESTION, text_format=Forecast).output_parsed


def embed(model):
    found = client(model).embeddings.create(model=model, input=["one", "three"])
    return [one.embedding for one in found.data]


report(
    *(text_chat, tool_chat_stream, typed_chat),
    *(text_responses, tool_responses_stream, typed_responses, embed),
)
