"""The double is strict: if it let a wrong call through, the other tests would prove little."""

import subprocess
import sys

import pytest

from tests.trtllm.rig import LLM_1_2, LLM_1_3, deployment

_TRY_EACH = """
import sys
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.bindings import executor as tle
for call in sys.argv[1:]:
    try:
        eval(call)
    except Exception as error:
        print(type(error).__name__)
    else:
        print("accepted")
"""
_BOTH = {
    "tle.SamplingConfig(1, top_k=1, seed=3)": "accepted",
    "tle.SamplingConfig(random_seed=3)": "TypeError",
    "tle.SamplingConfig(top_k=1.0)": "TypeError",
    "tle.SamplingConfig(top_p=0.0)": "RuntimeError",
    "tle.Request((1, 2), 5)": "TypeError",
    "tle.Request([1, 2], 5, True)": "TypeError",
    "SamplingParams(max_new_tokens=3)": "TypeError",
    "SamplingParams(n=2)": "ValueError",
    "LLM('model', max_model_len=3)": "ValueError",
}


@pytest.mark.parametrize(
    ("flavour", "own"),
    [
        (LLM_1_2, {"tle.Executor": "accepted"}),
        (
            LLM_1_3,
            {
                "tle.Executor": "AttributeError",
                "LLM('m', sampler_type='TRTLLMSampler')": "ValueError",
            },
        ),
    ],
)
def test_wrong_calls_are_rejected(flavour, own):
    calls = _BOTH | own
    with deployment(flavour):
        output = subprocess.check_output([sys.executable, "-c", _TRY_EACH, *calls], text=True)
    assert dict(zip(calls, output.split(), strict=True)) == calls
