"""The Executor contract, kept by pools of 2 + 2 executors."""

import pytest

from tests.contract.suite import ExecutorContract
from tests.support.models import tiny_model
from tokentide.executors.factory import start_executor
from tokentide.settings import Settings


class TestBuiltinPools(ExecutorContract):
    @pytest.fixture(scope="class")
    def model(self):
        return tiny_model()

    @pytest.fixture(scope="class")
    def executor(self, model):
        settings = Settings(
            model=str(model),
            gpus=(),
            cpu_threads=1,
            max_batch_size=12,
            # Unequal, and small enough that prompts are chunked and requests have to queue.
            context_pool=({"max_num_tokens": 48}, {"max_num_tokens": 100}),
            generation_pool=({}, {"scheduler_policy": "max_utilization"}),
        )
        executor = start_executor(settings)
        yield executor
        executor.shutdown()
