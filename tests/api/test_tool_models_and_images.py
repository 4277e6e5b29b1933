"""App tools that take or return Pydantic models, or return images."""

import datetime
import json
from dataclasses import dataclass
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from soba import ConfigError
from support.command import defining
from support.pictures import decode, noise, picture
from support.script import call


class Item(BaseModel):
    model_config = ConfigDict(strict=True)
    unit_price: float = Field(alias="unitPrice", gt=0)
    due: datetime.date | None = None
    parts: list["Item"] = []


class Order(BaseModel):
    code: str
    items: list[Item]

    @field_validator("code")
    @classmethod
    def known(cls, code):
        if not code.startswith("a"):
            raise ValueError("a code starts with a")
        return code.upper()


@dataclass
class Box:
    item: Item


@dataclass
class Address:
    city: str


class Depot(BaseModel):
    address: Address


class Scan(BaseModel):
    page: bytes
    token: SecretStr


def place(
    order: Order,
    to: Address,
    extras: list[Box | Depot] | None = None,
    copies: Annotated[int, Field(ge=1)] = 1,
):
    """Place an order.

    Args:
        order: What to order.
    """
    kinds = [type(one).__name__ for one in (order.items[0].due, to, *(extras or ()))]
    return {"orders": [order], "kinds": kinds}


def test_models_are_described_validated_and_returned(soba, server):
    item = {"unitPrice": 2.5, "due": "2030-01-02", "parts": []}
    good = {
        "order": {"code": "a1", "items": [item]},
        "to": {"city": "Oslo"},
        "extras": [{"item": item}, {"address": {"city": "Bergen"}}],
    }
    bad = {"order": {"code": "b", "items": [{"unit_price": 1}]}, "to": good["to"], "copies": 0}
    done, refused = soba.use(call("place", **good), call("place", **bad), tools=[place])
    assert json.loads(done) == {
        "orders": [{"code": "A1", "items": [item]}],
        "kinds": ["date", "Address", "Box", "Depot"],
    }
    assert "a code starts with a - at `$.order.code`" in refused
    assert "Field required - at `$.order.items[0].unitPrice`" in refused
    assert "greater than or equal to 1 - at `$.copies`" in refused
    schema = server.last["tools"][-1]["function"]["parameters"]
    assert schema["required"] == ["order", "to"]
    assert schema["properties"]["order"]["description"] == "What to order."
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(good) and len(list(validator.iter_errors(bad))) == 2


def test_a_model_with_no_schema_is_refused(soba):
    class Opaque(BaseModel, arbitrary_types_allowed=True):
        error: Exception

    def report(what: Opaque):
        pass

    with pytest.raises(ConfigError, match="report cannot be a tool: Cannot generate"):
        soba.run(tools=[report])


def returning(*values):
    def give(number: int):
        return values[number]

    return [call("give", number=number) for number in range(len(values))], [give]


def test_images_are_taken_from_any_depth(soba, server):
    from PIL import Image

    red, blue = picture(color=(255, 0, 0)), picture(color=(0, 0, 255))
    green = Image.new("CMYK", (4, 4), (255, 0, 255, 0))
    calls, tools = returning(
        red, ["Two:", Scan(page=blue, token="hush"), green], b"plain", [red] * 21, noise(1300)
    )
    results = soba.use(calls, tools=tools)
    assert results[:3] == [
        "[Image 1]",
        '["Two:",{"page":"[Image 1]","token":"**********"},"[Image 2]"]',
        '"cGxhaW4="',
    ]
    assert "at most 20 images" in results[3] and "image 1 is over 5 MB" in results[4]
    urls = [part["image_url"]["url"] for part in server.last["messages"][-1]["content"][1:]]
    colors = [decode(url.partition(",")[2]).corner for url in urls]
    assert colors == [(255, 0, 0), (0, 0, 255), (0, 255, 0)]


def test_a_model_that_cannot_see_is_told(soba, server):
    calls, tools = returning(picture())
    overrides = defining(server.provider(vision=False)) | {"provider": "lab"}
    [text] = soba.use(calls, tools=tools, overrides=overrides)
    assert "this model cannot see images" in text
