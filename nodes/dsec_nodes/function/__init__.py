"""The function backend: stateless sandboxes, each of whose calls has a fresh cell."""

from dsec_nodes.function.backend import FunctionBackend

__all__ = ["FunctionBackend"]
