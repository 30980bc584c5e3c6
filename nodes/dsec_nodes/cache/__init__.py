"""The layer cache: a process beside the agent that shows a shared store's layers as files."""
