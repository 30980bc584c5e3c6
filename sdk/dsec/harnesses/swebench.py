"""`mini-extra swebench` with dsec as its environment: `python -m dsec.harnesses.swebench`."""

import sys

from dsec.harnesses.extras import imports_of
from dsec.harnesses.mini_swe_agent import DsecEnvironment

with imports_of("mini-swe-agent"):
    from minisweagent.run.benchmarks import swebench


def main() -> None:
    ours = f"{DsecEnvironment.__module__}.{DsecEnvironment.__name__}"
    swebench.app(
        [*sys.argv[1:], "--environment-class", ours], prog_name=f"python -m {__spec__.name}"
    )


if __name__ == "__main__":
    main()
