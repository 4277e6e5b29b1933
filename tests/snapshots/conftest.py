import pytest


@pytest.fixture
def project(workspace):
    (workspace / "src/deep").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "src/deep/c.txt", "run.sh", "naïve *.txt", "private"):
        (workspace / name).write_bytes(f"{name}\r\nline\n".encode())
    (workspace / "run.sh").chmod(0o755)
    (workspace / "private").chmod(0o600)
    (workspace / "link").symlink_to("a.txt")
    (workspace / ".gitattributes").write_text("* text=auto eol=lf\n")
    (workspace / ".gitignore").write_text(".env\nbuild/\n")
    (workspace / ".env").write_text("SECRET=1")
    return workspace
