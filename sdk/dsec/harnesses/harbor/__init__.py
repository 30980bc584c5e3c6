"""Harbor's environment: `harbor run --env dsec.harnesses.harbor:DsecEnvironment`."""

from dsec.harnesses.extras import imports_of

with imports_of("harbor", python="3.12"):
    from dsec.harnesses.harbor import message_hook, reward_hook  # noqa: F401
    from dsec.harnesses.harbor.environment import DsecEnvironment
    from dsec.harnesses.harbor.options import DsecOptions

__all__ = ["DsecEnvironment", "DsecOptions"]
