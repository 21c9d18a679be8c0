import pytest

from tests.contract.suite import ExecutorContract
from tests.support.models import tiny_model
from tests.trtllm.rig import FLAVOURS, running


class TestOnTheDouble(ExecutorContract):
    @pytest.fixture(scope="class")
    def model(self):
        return tiny_model()

    @pytest.fixture(scope="class", params=FLAVOURS)
    def executor(self, request):
        # Few enough sequences in a step that requests have to queue.
        with running(request.param, build={"max_beam_width": 4}, max_batch_size=12) as rig:
            yield rig.executor
