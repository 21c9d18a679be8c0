"""Stream text from language models through Triton Inference Server."""
