"""The node agent, which holds the sandboxes of one host, and its backends."""
