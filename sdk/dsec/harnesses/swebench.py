"""`mini-extra swebench` on dsec, with the same arguments: `python -m dsec.harnesses.swebench`.

mini-swe-agent's batch runner tells only its own environment classes which image an instance has.
"""

from typing import Any

from dsec.harnesses.extras import imports_of
from dsec.harnesses.mini_swe_agent import DsecEnvironment

with imports_of("mini-swe-agent"):
    from minisweagent import Environment
    from minisweagent.run.benchmarks import swebench


def main() -> None:
    make_environment = swebench.get_sb_environment

    def on_dsec(config: dict[str, Any], instance: dict[str, Any]) -> Environment:
        given = config.get("environment", {})
        environment = given | {
            "environment_class": f"{DsecEnvironment.__module__}.{DsecEnvironment.__name__}",
            "image": swebench.get_swebench_docker_image_name(instance),
            "labels": given.get("labels", {}) | {"task": instance["instance_id"]},
        }
        return make_environment(config | {"environment": environment}, instance)

    swebench.get_sb_environment = on_dsec
    swebench.app(prog_name=f"python -m {__spec__.name}")


if __name__ == "__main__":
    main()
