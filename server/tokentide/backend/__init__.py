"""Between Triton's tensors and the Executor: the three models of the ensemble."""
