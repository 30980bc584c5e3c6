"""Inspect AI's sandbox `dsec`. Inspect finds it through an entry point."""

from dsec.harnesses.extras import imports_of

with imports_of("inspect"):
    from dsec.harnesses.inspect_ai.config import DsecConfig
    from dsec.harnesses.inspect_ai.environment import DsecEnvironment

__all__ = ["DsecConfig", "DsecEnvironment"]
