"""docs/client.md, with the client installed alone in a fresh environment."""

import shutil
import subprocess
import sys
import venv

import pytest

import tokentide_client
from tests.client.examples import ROOT, examples, page, run_example


def pip_install(python, *arguments):
    command = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client-alone")
    venv.create(folder, symlinks=True)
    pip_install(folder / "bin/python", ROOT / "client")
    yield folder / "bin/python"
    shutil.rmtree(folder)


@pytest.mark.parametrize("code", examples("client.md", "python"), ids=lambda code: "example")
def test_example(python, server, tmp_path, code):
    run_example([python, "-I"], code, {"127.0.0.1:8001": server.grpc_url}, tmp_path)


def test_it_brings_nothing_heavy(python):
    packages = {path.name for path in python.parents[1].glob("lib/*/site-packages/*")}
    assert "tokentide_client" in packages
    assert not packages & {"tokentide", "torch", "transformers", "msgspec"}
    assert next(python.parents[1].glob("lib/*/site-packages/tokentide_client/py.typed"))


def test_it_resolves_together_with_locust(python):
    pip_install(python, "--dry-run", ROOT / "client", "locust")


def test_every_option_is_documented():
    names = tokentide_client.Options.__annotations__
    assert [name for name in names if f"`{name}`" not in page("client.md")] == []
