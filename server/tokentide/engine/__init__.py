"""The built-in PyTorch engine. It runs in its own process: see `process.py`."""
