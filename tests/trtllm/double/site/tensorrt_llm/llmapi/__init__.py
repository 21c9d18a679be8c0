from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.llmapi.params import (
    DisaggregatedParams,
    GuidedDecodingParams,
    RequestError,
    SamplingParams,
)

__all__ = ["LLM", "DisaggregatedParams", "GuidedDecodingParams", "RequestError", "SamplingParams"]
