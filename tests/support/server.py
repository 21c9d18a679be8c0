"""Real servers for tests, on free loopback ports."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tokentide.supervisor.keeper import KeptProcess
from tokentide.supervisor.ports import PORT_SETTINGS as PORT_NAMES
from tokentide.supervisor.ports import http_get
from tokentide.supervisor.run_files import RunFiles

TOKENTIDE = [sys.executable, "-m", "tokentide"]
START_TIMEOUT_S = 400
RUNNING = []
"""The servers of this process, whose logs go with the report of a failed test."""


@dataclass
class Server:
    ports: dict
    log_file: Path
    process: object
    """`serve` as a `subprocess.Popen`, or a plain Triton as a `psutil.Process`."""

    @property
    def grpc_url(self):
        return f"127.0.0.1:{self.ports['grpc_port']}"

    @property
    def http_url(self):
        return f"http://127.0.0.1:{self.ports['http_port']}"

    @property
    def metrics_url(self):
        return f"http://127.0.0.1:{self.ports['metrics_port']}/metrics"

    @property
    def api_url(self):
        return f"http://127.0.0.1:{self.ports['api_port']}"

    def log(self):
        return self.log_file.read_text(errors="replace")

    def log_tail(self):
        return "\n".join(self.log().splitlines()[-60:])

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def triton(self):
        everyone = [psutil.Process(self.process.pid), *self.descendants()]
        return next(p for p in everyone if Path(_argv(p)[0]).name == "tritonserver")

    def stub(self, model):
        """The process of `preprocessing`, `tensorrt_llm` or `postprocessing`."""
        return next(p for p in self.triton().children() if f"/{model}/1/" in " ".join(_argv(p)))

    def has_stubs(self):
        return any(_argv(p)[0].endswith("triton_python_backend_stub") for p in self.descendants())

    def gateway(self):
        return next(p for p in self.descendants() if _argv(p)[2:4] == ["tokentide", "gateway"])

    def engines(self):
        """The built-in engine's processes, or TensorRT-LLM's workers."""
        modules = (["tokentide.engine.process"], ["tokentide.executors.trtllm.worker"])
        found = [p for p in self.descendants() if _argv(p)[2:3] in modules]
        forks = {child for engine in found for child in engine.children()}
        return [engine for engine in found if engine not in forks]


def _argv(process):
    """A process may end while it is looked at."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline() or [""]
    return [""]


def wait_until(condition, what="the condition", timeout_s=120):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return result


def free_ports():
    """Below the range of outgoing connections, which could take one while the server loads."""
    ports = []
    while len(ports) < len(PORT_NAMES):
        port = 12000 + int.from_bytes(os.urandom(2), "big") % 20000
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            ports = list({*ports, port})
    return dict(zip(PORT_NAMES, ports, strict=True))


def clean_env(env=None):
    """This environment without the developer's own settings, plus `env`."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("TOKENTIDE_")}
    return own | {name: str(value) for name, value in (env or {}).items()}


@contextlib.contextmanager
def running_server(model, *, env=None, command=TOKENTIDE, flags=(), wait=True, **settings):
    """`tokentide serve`, ready. Its engine has one thread unless the settings say otherwise."""
    settings = {"cpu_threads": 1, "api_workers": 1} | free_ports() | settings
    with tempfile.TemporaryDirectory() as folder:
        config, log_file = Path(folder, "config.yaml"), Path(folder, "serve.log")
        config.write_text(yaml.safe_dump(settings))
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*_dying_with_us(), *command, "serve", str(model), "--config", str(config), *flags],
                env=clean_env(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        server = Server({name: settings[name] for name in PORT_NAMES}, log_file, process)

        def is_ready():
            assert process.poll() is None, f"serve exited:\n{server.log()}"
            return "\nReady" in server.log()

        try:
            with _reporting(server):
                if wait:
                    wait_until(is_ready, "serve to start", START_TIMEOUT_S)
                yield server
        finally:
            left = server.descendants() if process.poll() is None else []
            process.kill()
            process.wait()
            wait_until(lambda: not any(map(is_alive, left)), "the server's processes to end")


@contextlib.contextmanager
def running_triton(repository, env=None, arguments=()):
    """A plain `tritonserver` on a repository, ready. `env` adds to this process's environment."""
    ports = free_ports()
    with contextlib.closing(RunFiles()) as files, tempfile.NamedTemporaryFile() as log:
        argv = [
            *TOKENTIDE,
            "tritonserver",
            f"--model-repository={repository}",
            f"--backend-config=python,shm-region-prefix-name={files.shm_prefix}",
            *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
            *(f"--{name.replace('_', '-')}={ports[name]}" for name in PORT_NAMES[:3]),
            *arguments,
        ]
        kept = KeptProcess(argv, clean_env(env), log.file)
        server = Server(ports, Path(log.name), None)

        def is_ready():
            assert kept.ending() is None, f"tritonserver {kept.ending()}:\n{server.log()}"
            answer = http_get(f"127.0.0.1:{ports['http_port']}", "/v2/health/ready", timeout_s=5)
            return answer and answer[0] == 200

        try:
            with _reporting(server):
                wait_until(is_ready, "tritonserver to start", START_TIMEOUT_S)
                server.process = kept.command_process()
                yield server
        finally:
            kept.kill()


@contextlib.contextmanager
def _reporting(server):
    RUNNING.append(server)
    try:
        yield
    except Exception:
        print(server.log_tail())
        raise
    finally:
        RUNNING.remove(server)


def _dying_with_us():
    """A prefix for commands, so that a killed test run leaves no server."""
    # The signal comes when the starting thread ends, not its process.
    usable = shutil.which("setpriv") and threading.current_thread() is threading.main_thread()
    return ["setpriv", "--pdeathsig=KILL"] if usable else []


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def peak_bytes(pid):
    """The most memory that a process has had resident."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
