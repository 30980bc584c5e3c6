"""Harbor's environment: `harbor run --env dsec.harnesses.harbor:DsecEnvironment`."""

from dsec.harnesses.extras import imports_of

with imports_of("harbor", python="3.12"):
    from dsec.harnesses.harbor.environment import DsecEnvironment, DsecOptions

__all__ = ["DsecEnvironment", "DsecOptions"]
