"""What the Python clients' programs share. Each takes the models to try as its arguments.

A client finds the hub by its own usual variables. Its one setting is the `Soba-Accept` header, and
only for a hosted model.
"""

import json
import sys
import traceback

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"


class Forecast(BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Look up the weather in a city."""
    return f"sunny in {city}"


def headers(model):
    return {"Soba-Accept": "hosted"} if model.startswith("hosted") else {}


def report(*scenarios):
    """Print what each scenario returns or raises with each model, as JSON."""
    results = {}
    for scenario in scenarios:
        embeds = scenario.__name__.startswith("embed")
        for model in sys.argv[1:]:
            if embeds == model.endswith("embedder"):
                try:
                    result = scenario(model)
                except Exception:
                    result = traceback.format_exc(-2)
                results.setdefault(scenario.__name__, {})[model] = result
    print(json.dumps(results, default=BaseModel.model_dump))
