"""Install Tokentide's requirements into NVIDIA's image, and replace nothing that it is built on.

python3 install_requirements.py pyproject.toml
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import tomllib

# Left out, so that pip does not try to complete NVIDIA's builds with wheels from PyPI.
PROVIDED = re.compile(r"(nvidia-pytriton|torch|transformers)[^\w-]")
# pip fails rather than change one of these.
KEPT = re.compile(
    r"tensorrt.*|torch.*|triton|transformers|tokenizers|huggingface.hub|numpy|llguidance|xgrammar"
    r"|pydantic.*",
    re.IGNORECASE,
)


def main(pyproject: Path) -> int:
    declared = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    # The other extras would bring a second cuda-python.
    wanted = [
        requirement.replace("tritonclient[all]", "tritonclient[grpc]")
        for requirement in declared
        if not PROVIDED.match(requirement)
    ]
    # Of two copies on the path, the first is the one that is imported.
    versions = {each.name: each.version for each in reversed(list(distributions()))}
    pins = [f"{name}=={version}" for name, version in versions.items() if KEPT.fullmatch(name)]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir"]
        return subprocess.call([*pip, "--constraint", constraints.name, *wanted])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
