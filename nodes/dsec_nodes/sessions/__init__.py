"""Clients' calls on a node's sandboxes: commands, files and ports, and the record of them."""

from dsec_nodes.sessions.gateway import Gateway
from dsec_nodes.sessions.journal import Journal, Journals
from dsec_nodes.sessions.session import Session

__all__ = ["Gateway", "Journal", "Journals", "Session"]
