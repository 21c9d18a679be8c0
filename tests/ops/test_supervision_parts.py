"""The supervisor's parts, each without a server."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.server import is_alive, wait_until
from tokentide.cli import liveness
from tokentide.cli.child_log import ChildLog
from tokentide.cli.keeper import KeptProcess
from tokentide.cli.run_files import RunFiles, private_folder
from tokentide.errors import SetupError
from tokentide.settings import Settings

# Leaves a frozen orphan in a session of its own, prints its pid, then sleeps or exits.
ESCAPER = """
import os, signal, subprocess, sys, time
orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
orphan.send_signal(signal.SIGSTOP)
print(orphan.pid, flush=True)
time.sleep(float(sys.argv[1]))
os._exit(3)
"""


def test_nothing_outlives_a_kept_command():
    kept = KeptProcess([sys.executable, "-c", ESCAPER, "0"], os.environ, subprocess.PIPE)
    orphan = int(kept.output.readline())
    assert wait_until(kept.ending) == "exited with status 3"
    assert not psutil.pid_exists(orphan)


def test_nothing_outlives_a_killed_asker():
    command = [sys.executable, "-c", ESCAPER, "600"]
    code = (
        "import os, time; from tokentide.cli.keeper import KeptProcess;"
        f"kept = KeptProcess({command!r}, os.environ); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as asker:
        asker.stdout.readline()
        descendants = psutil.Process(asker.pid).children(recursive=True)
        asker.kill()
    assert len(descendants) == 3
    wait_until(lambda: not any(map(is_alive, descendants)))


def test_a_start_removes_the_files_of_dead_runs_and_only_those():
    code = (
        "import os; from tokentide.cli.run_files import RunFiles; files = RunFiles();"
        "files.folder.mkdir(); open(f'/dev/shm/{files.shm_prefix}0', 'x');"
        "print(files.folder, flush=True); os._exit(0)"
    )
    with contextlib.closing(RunFiles()) as living:
        region = Path("/dev/shm", f"{living.shm_prefix}0")
        region.touch()
        dead = Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())
        RunFiles().close()
        assert not dead.exists()
        assert not list(Path("/dev/shm").glob(f"{dead.name}*"))
        assert region.exists()
    assert not region.exists()


def test_a_run_folder_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    private_folder().chmod(0o777)
    with pytest.raises(SetupError, match="open to other users"):
        private_folder()


NOISE = b"""\
E0101 07:37:24.585479 7154 server.cc:241] "CudaDriverHelper has not been initialized."
Error: Failed to initialize NVML
"""
FAILURE = rb"""Loading weights: 50%
E0101 07:37:24.957340 7154 backend_model.cc:692] "ERROR: Failed to create instance: @\n\nAt:\n  x"
error: creating server: Internal - failed to load all models
"""


def test_a_refusal_is_picked_from_tritons_log_and_the_rest_of_the_report_dropped(capsys):
    output = NOISE + FAILURE.replace(b"@", rb"TritonModelException: [setup] no \"x\"; get one")
    assert ChildLog(io.BytesIO(output), verbose=False).close() == 'no "x"; get one'
    assert capsys.readouterr().err == "Loading weights: 50%\n"


def test_any_other_failure_is_shown_whole(capsys):
    output = NOISE + FAILURE.replace(b"@", b"KeyError: 3")
    assert ChildLog(io.BytesIO(output), verbose=False).close() is None
    assert "KeyError: 3\n\nAt:\n  x\nerror: creating server" in capsys.readouterr().err


def scrape(**stages):
    return "".join(
        f'nv_inference_pending_request_count{{model="{stage}",version="1"}} {pending}\n'
        f'nv_inference_exec_count{{model="{stage}",version="1"}} {executed}\n'
        for stage, (pending, executed) in stages.items()
    )


@pytest.mark.parametrize(
    ("before", "after", "restarted"),
    [
        (scrape(preprocessing=(90, 5)), scrape(preprocessing=(80, 15)), False),
        (scrape(preprocessing=(0, 5)), scrape(preprocessing=(0, 15)), True),
        (scrape(preprocessing=(90, 5)), scrape(preprocessing=(91, 5)), True),
        (
            scrape(preprocessing=(90, 5), postprocessing=(3, 2)),
            scrape(preprocessing=(80, 15), postprocessing=(13, 2)),
            True,
        ),
        (scrape(preprocessing=(90, 5)), "", True),
        ("", "", True),
    ],
)
def test_missed_probes_are_forgiven_only_while_every_queue_moves(
    monkeypatch, before, after, restarted
):
    monkeypatch.setattr(liveness, "_RETRY_AFTER_S", 0)
    probe = liveness.TritonProbe(Settings())
    probe._probe = lambda: "timed out"
    probe._scrape = iter([before, after]).__next__
    assert probe.find_fault() == ("timed out" if restarted else None)
