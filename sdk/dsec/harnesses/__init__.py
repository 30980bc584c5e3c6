"""Adapters for agent harnesses. Each module needs the extra of its name."""
