"""The process that holds TensorRT-LLM. It ends when its executor says so, or is gone."""

import contextlib
import gc
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import msgspec
import psutil

from tokentide.errors import SetupError
from tokentide.executors.trtllm import messages
from tokentide.executors.trtllm.driver import Driver, describe
from tokentide.executors.trtllm.engine_folder import read_engine_folder
from tokentide.executors.trtllm.guides import check_guide
from tokentide.executors.trtllm.handoff import engine_timeout_s
from tokentide.executors.trtllm.installation import broken_installation, find_installation
from tokentide.executors.trtllm.messages import Abort, Job, Load, Stop, Update
from tokentide.executors.trtllm.process import kill_all
from tokentide.executors.trtllm.watch import Watch

_SHUTDOWN_PATIENCE_S = 10.0
_decode = msgspec.msgpack.Decoder(messages.Command).decode


class Worker:
    _driver: Driver
    _watch: Watch

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        self._serving = False
        self._stopping = threading.Event()
        self._guide_checker = ThreadPoolExecutor(2, "guides")
        self._guide_lock = threading.Lock()
        self._checking: set[int] = set()

    def run(self) -> None:
        load = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Load)
        # From the start, so that a load of minutes ends too when the executor is gone.
        self._in_background(self._obey)
        try:
            self._driver = self._load(load)
            self._watch = Watch(self._driver, engine_timeout_s(load.settings.handoff_timeout_s))
            profile = self._watch.warm_up()
        except SetupError as error:
            return self.failed(str(error))
        except Exception as error:
            return self.failed(f"TensorRT-LLM cannot load {load.settings.model}: {describe(error)}")
        gc.freeze()  # A full collection would otherwise walk all that was imported, mid-stream.
        self._serving = True
        self._send(messages.Ready(profile, self._watch.stats))
        self._in_background(self._report_stats)
        if cause := self._watch.guard(self._stopping):
            return self.failed(cause)
        return self._driver.shutdown()

    def updated(self, updates: list[Update]) -> None:
        if updates:
            self._send(messages.Updates(updates))
            self._watch.observe(updates)

    def failed(self, cause: str) -> None:
        self._send(messages.Died(cause))

    def _load(self, load: Load) -> Driver:
        installation = find_installation()
        try:
            importlib.import_module("tensorrt_llm")
        except Exception as error:
            raise broken_installation(describe(error)) from None
        assert installation is not None
        if folder := read_engine_folder(load.settings.model):
            from tokentide.executors.trtllm.engine_driver import EngineDriver

            return EngineDriver(load.settings, load.placement, folder, installation, self)

        from tokentide.executors.trtllm.llm_driver import LlmDriver

        return LlmDriver(load.settings, load.placement, installation, self)

    def _obey(self) -> None:
        while not isinstance(command := self._next_command(), Stop):
            if isinstance(command, Abort):
                with self._guide_lock:
                    self._checking.discard(command.job_id)
                self._driver.abort(command.job_id)
            elif command.job.request.guide:
                self._checking.add(command.job_id)
                self._guide_checker.submit(self._start_guided, command.job_id, command.job)
            else:
                self._driver.start(command.job_id, command.job)
        self._stopping.set()
        # A shutdown can hang, and the executor may no longer be there to kill this process.
        time.sleep(_SHUTDOWN_PATIENCE_S if self._serving else 0)
        kill_all(psutil.Process().children(recursive=True))
        os._exit(1)

    def _next_command(self) -> messages.Command:
        try:
            command: messages.Command = _decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            return Stop()
        return command

    def _start_guided(self, job_id: int, job: Job) -> None:
        assert job.request.guide is not None
        try:
            failure = check_guide(job.request.guide, self._driver.guide_backend)
            with self._guide_lock:
                if job_id in self._checking and not failure:
                    self._driver.start(job_id, job)
        except Exception as error:
            failure = messages.Failure("engine", f"cannot start the guide: {describe(error)}")
        self._checking.discard(job_id)
        if failure:
            self.updated([Update(job_id, [], failure=failure)])

    def _report_stats(self) -> None:
        self._watch.report_stats(lambda stats: self._send(messages.NewStats(stats)), self._stopping)

    def _send(self, event: messages.Event) -> None:
        message = msgspec.msgpack.encode(event)
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send_bytes(message)

    def _in_background(self, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                task()
            except Exception as error:
                self.failed(describe(error))

        threading.Thread(target=run, name=task.__name__, daemon=True).start()


# MPI's ranks import this module too.
if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    Worker(Connection(int(sys.argv[1]))).run()
