"""Keeps sandboxes' core dumps off the host, whose `kernel.core_pattern` they share.

Where the pattern is a file's name, the kernel writes that file in the container, so a workload may
turn dumps on. Where it is a program, such as systemd-coredump, the kernel runs that on the host at
every limit except 1 byte. There the limit is 1, and a request to change it succeeds with no effect.
"""

import errno
import resource
from contextlib import suppress
from pathlib import Path

from dsec_nodes.isolation import seccomp
from dsec_nodes.isolation.plan import Plan

SYSCTLS = Path("/proc/sys")
_SUID_DUMP_AS_ROOT = "2"


def confine(plan: Plan) -> None:
    """Add the steps that set the launcher's limit, which every container inherits."""
    _, hard = resource.getrlimit(resource.RLIMIT_CORE)
    if hard == resource.RLIM_INFINITY and _stay_in_container():
        plan.call("prlimit64", 0, resource.RLIMIT_CORE, (0, hard), 0)
    else:
        forbid(plan)
        seccomp.install(plan, _fixed_limit_filter())


def forbid(plan: Plan) -> None:
    """Add the step that sets the limit to 1 byte, which stops a dump to a file or a program."""
    if not resource.getrlimit(resource.RLIMIT_CORE)[1]:
        with suppress(ValueError):  # the node lacks the right to raise it
            resource.setrlimit(resource.RLIMIT_CORE, (0, 1))
    limit = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    plan.call("prlimit64", 0, resource.RLIMIT_CORE, (limit, limit), 0)


def _stay_in_container() -> bool:
    """Whether the kernel looks up every dump's path in the tree of the process that crashed."""
    try:
        pattern = (SYSCTLS / "kernel/core_pattern").read_bytes()
    except FileNotFoundError:  # the kernel makes no dumps
        return True
    if pattern.startswith(b"/"):  # a setuid program's dump may be written from the host's root
        return (SYSCTLS / "fs/suid_dumpable").read_text().strip() != _SUID_DUMP_AS_ROOT
    return not pattern.startswith((b"|", b"@"))


def _fixed_limit_filter() -> bytes:
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NE, Arg

    def names_core(index: int) -> Arg:
        return Arg(index, MASKED_EQ, 0xFFFFFFFF, resource.RLIMIT_CORE)

    rules = seccomp.new_rules(ALLOW)
    rules.add_rule(ERRNO(0), "setrlimit", names_core(0))
    sets_core = names_core(1), Arg(2, NE, 0)
    rules.add_rule(ERRNO(0), "prlimit64", *sets_core, Arg(3, EQ, 0))
    # This caller also asks for the old limit, which a filter cannot give.
    rules.add_rule(ERRNO(errno.EPERM), "prlimit64", *sets_core, Arg(3, NE, 0))
    return seccomp.export(rules)
