"""The built wheel, installed outside the checkout. It borrows this environment's dependencies."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.models import tiny_model
from tests.support.server import running_server, wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The new environment's `bin` and `site-packages`."""
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", *folder.glob("*.whl")], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    # The .pth files of a folder that is added this way are not read, so the checkout stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv/bin", packages


def test_it_holds_every_source_file(installed):
    _, packages = installed
    sources = [
        file.relative_to(package.parent)
        for package in (ROOT / "server/tokentide", ROOT / "client/tokentide_client")
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    ]
    assert sources
    assert [source for source in sources if not (packages / source).exists()] == []


def test_it_serves_and_streams_a_reply(installed, tmp_path, monkeypatch):
    programs, packages = installed
    monkeypatch.chdir(tmp_path)
    env = {"PATH": os.defpath, "PYTHONPATH": ""}
    command = [programs / "tokentide"]
    with running_server(tiny_model(), env=env, command=command, flags=["--demo"]) as server:
        wait_until(lambda: "Still serving" in server.log(), "the demonstration")
        reply = server.log().partition("two sentences.\n")[2].partition("Still serving")[0]
        assert len(reply) > 100
        assert "failed" not in reply
        import_path = server.engines()[0].environ()["PYTHONPATH"]
        assert str(packages) in import_path
        assert str(ROOT / "server") not in import_path
