"""No change mixes encodings in a file, or changes the one that it has."""

import random
from codecs import BOM_UTF8

import pytest

from support.script import call

JAPANESE = "x = 1  # 日本語の表示\n"
LEGACY = ["shift_jis", "euc_jp", "gbk", "iso2022_jp"]
WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def edit(path, old, new, **arguments):
    return call("edit", path=path, old=old, new=new, **arguments)


def non_ascii(text):
    return [character for character in text if not character.isascii()]


def test_utf8_is_not_put_into_another_encoding_and_the_cause_is_named(soba, workspace):
    files = {name: JAPANESE.encode(name) for name in LEGACY + WIDE}
    files["latin-1"] = "x = 1\n# café\n".encode("latin-1")
    files["utf-16 with no NUL"] = "日本語".encode("utf-16")
    causes = {"latin-1": "not UTF-8 (byte 0xE9 at line 2)", "iso2022_jp": "ISO-2022"}
    calls = []
    for name, data in files.items():
        (workspace / name).write_bytes(data)
        content = "x = 2\n" if name.startswith("utf") else JAPANESE
        calls += [call("read", path=name), call("write", path=name, content=content)]
        calls += [edit(name, "1", "'あ'"), edit(name, "日本語", "x")]
    results = soba.use(calls)
    for index, (name, data) in enumerate(files.items()):
        cause = causes.get(name, "UTF-16" if name.startswith("utf") else "is not UTF-8")
        assert all(cause in result for result in results[4 * index + 1 : 4 * index + 4]), name
        assert (workspace / name).read_bytes() == data


def test_ascii_is_changed_unless_it_is_part_of_a_character(soba, workspace):
    text = (
        "表示 = 'a\\b'\n合計100\n"  # In Shift-JIS, 表 ends in a backslash. In ISO-2022, it is I=.
    )
    for name in ("shift_jis", "iso2022_jp"):
        (workspace / name).write_bytes(text.encode(name))
    refused = [edit("shift_jis", "\\", "/", all=True), edit("iso2022_jp", "=", ":", all=True)]
    safe = [
        edit(name, *change)
        for name in ("shift_jis", "iso2022_jp")
        for change in (("a\\b", "a/b"), ("100", "200"))
    ]
    results = soba.use(refused + safe)
    assert ["At line 1, `old` matches what may be part" in r for r in results[:2]] == [True] * 2
    for name in ("shift_jis", "iso2022_jp"):
        assert (workspace / name).read_bytes() == "表示 = 'a/b'\n合計200\n".encode(name)


def test_a_stray_byte_is_located_and_only_a_bom_vouches_for_utf8(soba, workspace):
    # The first character lies across the end of the first megabyte.
    data = b" " * (2**20 - 1) + "é = 1\n".encode() + b"\xff\n"
    (workspace / "bare").write_bytes(data)
    (workspace / "marked").write_bytes(BOM_UTF8 + data)
    refused, *_ = soba.use(
        [edit("bare", "1", "ü"), edit("bare", "é = 1", "é = 2"), edit("marked", "1", "ü")]
    )
    assert "byte 0xFF at line 2" in refused and "stray byte" in refused
    assert (workspace / "bare").read_bytes() == data.replace(b"1", b"2")
    assert (workspace / "marked").read_bytes() == BOM_UTF8 + data.replace(b"1", "ü".encode())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_edit_is_right_in_the_files_own_encoding_or_changes_nothing(soba, workspace, seed):
    alphabets = {
        "shift_jis": "表ソァアｱ能",
        "euc_jp": "表あｱ",
        "gbk": "丂乗中联",
        "gb18030": "乗ßÀ😀",
        "big5": "功許一",
        "latin-1": "éÃ©",
        "iso2022_jp": "表あ亜",
        "iso2022_kr": "가한",
        "utf-16-be": "表é",
        "utf-8": "表é😀",
    }
    chance, cases, calls = random.Random(seed), [], []
    for index, encoding in enumerate([*alphabets] * 12):
        alphabet = alphabets[encoding]
        # The first line keeps the bytes from being valid UTF-8 by chance.
        text = f"{alphabet}\n" + "".join(chance.choices(alphabet + "\\@A01= \n", k=12))
        data = text.encode(encoding)
        shown = data.decode(errors="replace")
        start = chance.choice([at for at, character in enumerate(shown) if character != "\ufffd"])
        old = shown[start : start + chance.randint(1, 2)]
        new = chance.choice(["", "z", "z", old + "z", "z" + old, alphabet[0]])
        (workspace / str(index)).write_bytes(data)
        cases.append((encoding, text, old, new))
        calls.append(edit(str(index), old, new, all=True))
    results = soba.use(calls)
    for index, (encoding, text, old, new) in enumerate(cases):
        after = (workspace / str(index)).read_bytes()
        if not results[index].startswith("Edited"):
            assert after == text.encode(encoding), cases[index]
        elif old.isascii() or encoding == "utf-8":
            assert after.decode(encoding) == text.replace(old, new) != text, cases[index]
        else:  # `old` has bytes that are UTF-8 by chance, and no character of the file
            assert non_ascii(after.decode(encoding)) == non_ascii(text), cases[index]
    assert 20 < sum(result.startswith("Edited") for result in results) < 100
