from tensorrt_llm._play import PLAY

if PLAY["import_error"]:
    raise ImportError(PLAY["import_error"])

from tensorrt_llm.llmapi import LLM, SamplingParams
from tensorrt_llm.version import __version__

__all__ = ["LLM", "SamplingParams", "__version__"]
