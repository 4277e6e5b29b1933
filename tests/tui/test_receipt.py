"""The receipt's text in each of the interface's languages."""

import pytest

from soba.core.formatting import receipt
from soba.core.results import ReceiptCheck, Result
from soba.tui import language


@pytest.mark.parametrize(
    ("code", "overflow", "outcome"),
    [
        ("en", "19, and 2 more", "(exit 1)"),
        ("ru", "19 и ещё 2", "(код выхода 1)"),
        ("zh", "19，另有 2 个", "退出码 1"),
    ],
)
def test_the_receipt_is_translated_and_its_values_stay_text(code, overflow, outcome):
    paths = ("{paths}", *map(str, range(1, 22)))
    result = Result(status="completed", changed=paths, checks=(ReceiptCheck("echo {0}", 1),))
    language.set_language(code)
    try:
        (changed, _), (checked, kind) = receipt(result, language._)
    finally:
        language.set_language("en")
    assert "{paths}, 1, 2" in changed and changed.endswith(overflow)
    assert "echo {0}" in checked and outcome in checked and kind == "failed"
