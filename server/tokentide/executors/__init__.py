"""The Executor protocol and its implementations."""
