"""A project with private files, for the tests of `denyPaths`."""

import subprocess
from pathlib import Path

from support.programs import need

SECRET = "s3cr3t-value"
PATTERNS = [".env", ".env.*", "!.env.example", "*.pem", "secrets/**"]
PRIVATE = (".env", "app/.env.local", "app/deep/server.pem", "secrets/a.txt", "secrets/in/b.txt")


def write_files(files, folder="."):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def make_project(folder="."):
    public = {"app/main.py": "KEY=public\n", ".env.example": "KEY=example\n"}
    write_files(dict.fromkeys(PRIVATE, f"KEY={SECRET}\n") | public, folder)


def assert_intact(folder="."):
    assert [Path(folder, name).read_text() for name in PRIVATE] == [f"KEY={SECRET}\n"] * 5


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = [need("git"), *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def commit_all(*init_options):
    git("init", "-q", "-b", "main", *init_options)
    git("add", "-A")
    git("commit", "-qm", "First")
