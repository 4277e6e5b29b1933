from support.script import call


def search(**arguments):
    return call("search", **arguments)


def create(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def check(soba, *cases, **options):
    """Make the call of each (call, expected result) in one turn, and compare."""
    calls, expected = zip(*cases, strict=True)
    results = soba.use(list(calls), **options)[-len(calls) :]
    for made, result, wanted in zip(calls, results, expected, strict=True):
        assert result == wanted, f"{made} gave {result!r}, not {wanted!r}"
