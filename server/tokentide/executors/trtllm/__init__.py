"""TensorRT-LLM behind the Executor protocol.

`executor.py` keeps the protocol's promises. The library itself is loaded only by `worker.py`, in a
process of its own, through one of two drivers: `engine_driver.py` and `llm_driver.py`.
"""
