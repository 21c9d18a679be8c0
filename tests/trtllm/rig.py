"""TensorRT-LLM executors on the double, for each kind of model and version that they claim."""

import contextlib
import tempfile
from dataclasses import dataclass

from tests.contract.replies import Collector
from tests.support.models import tiny_model
from tests.trtllm.double import Double
from tokentide.executors.selection import start_engine
from tokentide.settings import Placement
from tokentide.settings_loader import to_settings

ENGINE, LLM_1_2, LLM_1_3 = FLAVOURS = ("engine-1.2.1", "checkpoint-1.2.1", "checkpoint-1.3.0")


@contextlib.contextmanager
def deployment(flavour, *, play=None, build=None, env=None, **settings):
    """Installs the double for this process's children. Gives it, and settings that serve
    `tiny_model()` with it. `build` changes the engine folder's build config.
    """
    kind, version = flavour.split("-")
    with tempfile.TemporaryDirectory() as folder:
        double = Double(folder, version, **play or {})
        model = {"model": str(tiny_model()), "max_batch_size": 64}
        if kind == "engine":
            engine = double.engine_folder(tiny_model(), **build or {})
            model |= {"model": str(engine), "tokenizer": str(tiny_model())}
        with double.installed(**env or {}):
            yield double, model | settings


@dataclass
class Rig:
    double: Double
    executor: object
    collector: Collector

    def run(self, request):
        return self.collector.run(request)


@contextlib.contextmanager
def started(double, settings, role="both"):
    executor = start_engine(to_settings(settings), Placement(role=role))
    try:
        yield Rig(double, executor, Collector(executor))
    finally:
        executor.shutdown()


@contextlib.contextmanager
def running(flavour, **options):
    """One executor. The options are those of `deployment`."""
    with deployment(flavour, **options) as (double, settings), started(double, settings) as rig:
        yield rig
