"""A package for the real npm to fetch."""

import io
import json
import tarfile


def publish_npm_package(folder, origin, manifest, files):
    """Put a package in `folder`, so that it is an npm registry when served at `origin`."""
    name, version = manifest["name"], manifest["version"]
    with tarfile.open(folder / f"{name}.tgz", "w:gz") as archive:
        for path, text in {"package.json": json.dumps(manifest), **files}.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    versions = {version: manifest | {"dist": {"tarball": f"{origin}/{name}.tgz"}}}
    packument = {"name": name, "dist-tags": {"latest": version}, "versions": versions}
    (folder / name).write_text(json.dumps(packument))
