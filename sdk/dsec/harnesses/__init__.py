"""Adapters for agent harnesses: `inspect_ai`, `harbor` and `mini_swe_agent`. Each has an extra."""
