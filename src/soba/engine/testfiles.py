"""Recognising test files by the naming conventions of the main languages."""

import re

_TEST_FOLDER = re.compile(
    r"(?i:tests?|spec|e2e|cypress|testdata|__(tests?|snapshots|mocks|fixtures)__)"
    r"|(?i:.+[._-]tests?)"  # integration_tests, Shop.Tests
    r"|.*[a-zA-Z0-9]Tests|(android|common|functional|integration|jvm|unit)Test"  # Xcode, Gradle
)
_TEST_NAME = re.compile(
    r"(tests?|conftest)\.(py|rs|rb|[cm]?[jt]s)"
    r"|test[_-].+\.(py|rb|c|cc|cpp|cxx|lua|sh|[rR]|[cm]?js)"
    r"|.+_(tests?|unittest|SUITE)\.(go|py|rs|rb|c|cc|cpp|cxx|dart|exs|erl|clj[cs]?|zig|sh|[jt]sx?)"
    r"|.+_spec\.(rb|lua|cr|js)"
    r"|.+\.(test|spec|cy|e2e|e2e-spec)\.([cm]?[jt]sx?)(\.snap)?"
    r"|(Test[A-Z].*|.+(Tests?|TestCase|[a-z]IT))\.(java|kt|scala|groovy|cs|fs|vb|php|swift|mm?)"
    r"|.+(Spec|Suite)\.(scala|groovy|kt|hs|swift)"
    r"|.+\.(t|bats|feature|t\.sol|Tests\.ps1|tftest\.hcl)"
)
_CACHE_FOLDERS = frozenset({"__pycache__", ".pytest_cache", "node_modules"})


def is_test_file(path: str) -> bool:
    """Whether a path, relative to the workspace, names a test or a file in a folder of tests."""
    *folders, name = path.split("/")
    if not _CACHE_FOLDERS.isdisjoint(folders):
        return False
    return bool(_TEST_NAME.fullmatch(name)) or any(map(_TEST_FOLDER.fullmatch, folders))
