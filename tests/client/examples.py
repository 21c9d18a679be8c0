"""Runs the code blocks of a page of the manual."""

import re
import subprocess
from pathlib import Path

from tests.support.server import clean_env

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def examples(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```$", page(name), re.DOTALL | re.MULTILINE)
    assert found, f"{name} has no {language} block"
    return found


def run_example(command, code, replacements, folder):
    """Returns what it prints. `replacements` point it at the test's own server or model."""
    for shown, used in replacements.items():
        code = code.replace(shown, str(used))
    script = folder / "example"
    script.write_text(code, encoding="utf-8")
    environment = clean_env({"TOKENTIDE_CPU_THREADS": 1})
    run = subprocess.run(
        [*command, script], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr
    return run.stdout
