"""What the tests do with each example in the manual.

A block is known by its page and by words that only it holds there. One that is not listed fails
`test_examples.py`, but for SQL, which is run.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tests.release import scene


@dataclass(frozen=True)
class Run:
    given: Callable | None = None
    boots: bool = False
    """It boots a machine, so `./run test-vm` runs it, apart from the page's other blocks."""
    prints: bool = False
    """The `text` block that follows it is its exact output."""


@dataclass(frozen=True)
class Elsewhere:
    """That file runs the block, or takes the same steps. Here it is parsed."""

    test: str


@dataclass(frozen=True)
class Parsed:
    why_not_run: str


OWN_CLUSTER = {"README", "cli", "network", "tutorial"}
"""These pages start one. Each of the others gets a project on the tests' shared cluster."""

EXAMPLES = {
    "README": {
        "./run demo": Elsewhere("release/test_demo.py"),
        "dsec up": Run(scene.checkout),
        "import dsec": Run(),
        "dsec replay": Run(),
    },
    "backends": {'"microvm"': Run(boots=True)},
    "build": {"dsec image build": Run(scene.task), "build_image": Run(), "dsec sql": Run()},
    "bus": {"nats.connect": Run()},
    "cli": {"dsec up": Run(scene.repo_folder), "git diff": Run(scene.changed_checkout)},
    "commands": {
        "stdin=diff": Run(scene.sandbox_on_repo),
        "sandbox.start": Run(),
        "sandbox.shell": Run(),
        "sandbox.forward": Run(),
    },
    "compose": {
        "cat >compose.yaml": Run(),
        "client.compose(": Run(),
        "prepare_compose": Run(),
    },
    "compositions": {
        "create_composition(services) as": Run(),
        "app.fork(1)": Run(),
        "app.rewind(": Run(),
    },
    "dashboard": {"dsec dashboard": Elsewhere("dashboard/test_server.py")},
    "density": {"--swap-mb": Parsed("it gives the host 16 GiB of swap")},
    "deployment": {
        "dsec init": Elsewhere("deployment/test_servers.py"),
        "dsec units": Elsewhere("deployment/test_systemd.py"),
        "systemd-run": Elsewhere("deployment/test_systemd.py"),
        "pip install": Parsed("it needs a second release"),
        "dsec backup": Elsewhere("deployment/test_backup.py"),
    },
    "functions": {
        "outputs=": Run(scene.solution),
        "-o answer.txt": Run(),
        "preload=": Run(),
        "client.call_many(": Run(),
        "--cases": Run(),
    },
    "grading": {"sandbox.grade": Run(scene.hidden_tests), "dsec grade": Run(scene.running_sandbox)},
    "docker-api": {"dsec gateway": Elsewhere("gateways/docker/test_lifecycle.py")},
    "e2b": {"from e2b": Elsewhere("gateways/e2b/test_clients.py")},
    "gateway": {"dsec gateway": Elsewhere("gateways/test_profile.py")},
    "sandbox-fusion": {"dsec gateway": Elsewhere("gateways/test_fusion.py")},
    "tasks": {
        "check.wrong": Run(),
        "CompositionPlan": Run(),
        "dsec task check": Run(scene.tasks),
        "solution = ": Parsed("it needs a repository and its patch"),
    },
    "harnesses": {
        "inspect eval": Elsewhere("harnesses/test_inspect.py"),
        "harbor run": Elsewhere("harnesses/test_harbor.py"),
        "swe_batch": Elsewhere("harnesses/test_mini_swe_agent.py"),
    },
    "history": {"sandbox.note(": Run(), "dsec history": Run(), "dsec_replay.timeline": Run()},
    "images": {"ghcr.io": Parsed("it needs public registries"), "./tools": Run(scene.tools)},
    "jobs": {
        ".follow(": Run(),
        "job.lease": Run(scene.trainer),
        "job.sandboxes": Run(scene.job_under_way),
    },
    "machines": {"--disk": Parsed("it needs a bootable disk, and a person"), "image agent": Run()},
    "network": {
        "set_network": Run(scene.mirrors),
        "[network.services]": Parsed("it names the servers of another network"),
        "proxy =": Elsewhere("network/test_http_proxy.py"),
    },
    "nodes": {
        "node add": Elsewhere("deployment/test_nodes.py"),
        "node drain": Elsewhere("deployment/test_nodes.py"),
    },
    "private-networks": {"networks=": Run(), "network_of": Run()},
    "projects": {"team=$(": Run(), "--tls-cert": Elsewhere("cli/test_tls.py")},
    "queries": {"dsec report": Run(scene.past_job), "client.report": Run()},
    "replay": {"dsec replay": Run(), "import dsec": Run()},
    "retention": {"v1/archive": Elsewhere("samples/test_samples.py")},
    "rollouts": {"rollouts.submit": Run(scene.agent)},
    "sandboxes": {"import dsec": Run(), "console()": Run(scene.vm, boots=True)},
    "security": {"protect=": Run(scene.repo_layer)},
    "settings": {"version = 1": Parsed("it gives the host 16 GiB of swap")},
    "simulation": {"tests.simulation": Elsewhere("simulation/test_simulation.py")},
    "services": {"healthcheck=": Run(prints=True)},
    "savepoints": {
        "sandbox.rewind": Run(scene.repo_layer),
        "dsec rewind": Run(),
        "recover=True": Run(),
    },
    "snapshots": {
        "sandbox.snapshot": Run(scene.repo_layer),
        "dsec snapshot": Run(scene.running_sandbox),
        "sandbox.start": Run(scene.microvm_on_repo, boots=True),
    },
    "sql": {
        "select image": Run(scene.past_job),
        "client.sql(": Run(),
        "--parameter": Run(),
        "sql_to_parquet": Run(),
    },
    "store": {"s3://": Parsed("it needs a bucket on the internet")},
    "tutorial": {
        "dsec up": Run(scene.checkout),
        "dsec image import": Run(),
        "sandbox.grade": Run(prints=True),
        "dsec replay": Run(),
        "dsec sql": Run(prints=True),
        "dsec down": Run(),
    },
    "volumes": {"create_volume": Run(), "[directories.": Elsewhere("system/test_volumes.py")},
}


def plan(block):
    listed = [how for words, how in EXAMPLES.get(block.page, {}).items() if words in block.text]
    if not listed and block.language == "sql":
        return Run()
    assert len(listed) == 1, f"{block} must match one entry in tests/release/examples.py"
    return listed[0]
