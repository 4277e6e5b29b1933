"""`soba.events`: the classes that an app matches on, and their JSON form."""

import dataclasses
import datetime
import json
from typing import get_args, get_type_hints

import msgspec
import pydantic
import pytest

import soba
from soba.core.events import AnyEvent, RetryNotice
from soba.events import Event, RunFinished, TextDelta
from support.script import call


def test_every_kind_is_exported_is_in_the_union_and_has_its_tag_as_its_type():
    kinds = {kind for kind in soba.Event.__subclasses__() if kind.__module__.startswith("soba.")}
    assert set(get_args(AnyEvent)) == kinds
    assert {getattr(soba.events, name) for name in soba.events.__all__} == {soba.Event, *kinds}
    for kind in kinds:
        (literal,) = get_args(get_type_hints(kind)["type"])
        assert (kind.type,) == get_args(literal) == (kind.__struct_config__.tag,)


def test_event_is_still_the_base_class():
    assert Event is soba.Event and isinstance(TextDelta("a"), soba.Event)
    assert RetryNotice().type == RetryNotice().to_dict()["type"] == "notice"
    fields = {"type": "text_delta", "text": "é", "run_id": "", "seq": 0, "time": ""}
    assert TextDelta("é").to_dict() == fields


@pytest.mark.slow
def test_to_dict_is_what_the_command_prints(soba, server):
    server.play(call("write", path="a.txt", content="é\n"), call("read", path="a.txt"), "Done.")
    printed = [json.loads(line) for line in soba("--json", "Go").stdout.splitlines()]
    kinds = {kind.type: kind for kind in get_args(AnyEvent)}
    assert len({fields["type"] for fields in printed}) > 5
    assert [msgspec.convert(one, kinds[one["type"]]).to_dict() for one in printed] == printed


def test_to_dict_turns_an_apps_types_into_json():
    class Line(pydantic.BaseModel):
        unit_price: float = pydantic.Field(alias="unitPrice")

    @dataclasses.dataclass
    class Invoice:
        due: datetime.date
        lines: tuple[Line, ...]

    def finished(output):
        return RunFinished(soba.Result(status="completed", output=output))

    line = Line(unitPrice=2.5)
    assert finished(line).to_dict()["result"]["output"] == {"unitPrice": 2.5}
    event = finished(invoice := Invoice(datetime.date(2030, 1, 2), (line,)))
    plain = {"due": "2030-01-02", "lines": [{"unitPrice": 2.5}]}
    assert event.to_dict() == finished(plain).to_dict() == json.loads(json.dumps(event.to_dict()))
    event.set_plain_result(soba.Result(status="completed", output={"due": "2030-01-02"}))
    assert event.to_dict()["result"]["output"] == {"due": "2030-01-02"}
    assert event.result.output is invoice
