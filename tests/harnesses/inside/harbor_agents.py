"""Agents for `harbor run --agent harbor_agents:NAME`."""

import asyncio
import json
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from harbor.agents.installed.base import NonZeroAgentExitCodeError
from harbor.agents.nop import NopAgent
from harbor.models.trajectories import Agent, Step, Trajectory
from injected import kill_init, kill_init_at, new_marker, node_away

SERVE = "tail -f /dev/null"


class Scripted(NopAgent):
    """Runs its instruction as a command or, after an `@`, as one of its methods."""

    lost_before = False

    async def run(self, instruction, environment, context):
        if instruction.startswith("@"):
            await getattr(self, instruction[1:].strip())(environment)
        else:
            await environment.exec(instruction)

    async def talks(self, environment):
        """Rewrites its trajectory after each turn, as Terminus does."""
        steps = []
        for message in ("first", f"second {os.environ['OTHER_API_KEY']}", "x" * (3 << 20)):
            await environment.exec(f"echo turn {len(steps)}")
            steps.append(Step(step_id=len(steps) + 1, source="agent", message=message))
            document = Trajectory(agent=Agent(name="scripted", version="1"), steps=steps)
            (self.logs_dir / "trajectory.json").write_text(json.dumps(document.to_json_dict()))

    async def keys(self, environment):
        await environment.exec(
            "echo $MODEL_API_KEY pytest", env={"MODEL_API_KEY": "passed-0123456"}
        )
        await environment.exec(f"echo '{os.environ['OTHER_API_KEY']}' | tee /auth.json")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config").write_text(f"use {os.environ['THIRD_API_KEY']}")
            await environment.upload_dir(folder, "/home")
            login = {"mode": "ordinary-value", "tokens": {"refresh_token": "filed-0123456"}}
            Path(folder, "auth.json").write_text(json.dumps(login))
            await environment.upload_file(Path(folder, "auth.json"), "/home")
        shown = (await environment.exec("cat /home/config /home/auth.json")).stdout
        assert shown == f"use {os.environ['THIRD_API_KEY']}{json.dumps(login)}"

    async def lost(self, environment):
        await kill_init(environment.sandbox)
        await environment.exec("sleep 600")

    async def lost_quietly(self, environment):
        with suppress(Exception):
            await self.lost(environment)

    async def lost_after(self, environment):
        """Harbor meets the fault as it collects the artifacts, and swallows it."""
        await environment.exec("touch /answer")
        await kill_init(environment.sandbox)

    async def lost_sidecar(self, environment):
        await kill_init(environment.composition["proxy"])

    async def wreck_the_sidecar(self, environment):
        fill = "cat /dev/zero >/fill; cat /dev/zero >/dev/shm/fill; rm /etc/passwd; kill -9 -1"
        crowd = "for i in $(seq 20); do sleep 600 >/dev/null 2>&1 & done"
        await environment.service_exec(f"{fill}; {crowd}", service="api", user=0)

    async def lost_in_the_tests(self, environment):
        await environment.exec(f"echo {(marker := new_marker())} >/marker")
        self.killing = asyncio.create_task(kill_init_at(marker))

    async def restarted(self, environment):
        command = "touch /began; until [ -e /go ]; do sleep .02; done; touch /answer"
        running = asyncio.create_task(environment.exec(command))
        await environment.exec("until [ -e /began ]; do sleep .02; done")
        os.kill(int(os.environ["NODE_PID"]), signal.SIGKILL)
        await environment.exec("touch /go")
        await running

    async def lost_once(self, environment):
        if not Scripted.lost_before:
            Scripted.lost_before = True
            await self.lost(environment)

    async def away_quietly(self, environment):
        with node_away(environment.sandbox), suppress(Exception):
            await environment.exec("true")

    async def away_in_a_transfer(self, environment):
        with node_away(environment.sandbox), suppress(Exception):
            await environment.download_file("/etc/passwd", self.logs_dir / "passwd")

    async def away_as_a_failure(self, environment):
        await self.away_quietly(environment)
        raise NonZeroAgentExitCodeError("which Harbor grades")

    async def away_in_the_tests(self, environment):
        """The node is away for twice the verifier's timeout, as the tests are uploaded."""
        upload_dir = environment.upload_dir

        async def outage():
            with node_away(environment.sandbox, patience=600):
                await asyncio.sleep(4)

        async def held_up(**arguments):
            await asyncio.gather(outage(), upload_dir(**arguments))

        environment.upload_dir = held_up

    async def away_until_the_timeout(self, environment):
        with node_away(environment.sandbox, patience=600):
            await environment.exec("true")


class Prober(NopAgent):
    """Uses the environment as installed agents do, and saves what it saw."""

    async def run(self, instruction, environment, context):
        if "stop" in instruction:
            await environment.sandbox.stop()
            await environment.exec("true")
        if "overrun" in instruction:
            await environment.exec(f"setsid nohup {SERVE} & nohup {SERVE} & sleep 600")
        with tempfile.TemporaryDirectory() as private:
            Path(private, "note").write_text("hello")
            await environment.upload_dir(private, "/tmp")
            await environment.upload_dir(private, "/new")
            await environment.upload_file(Path(private, "note"), "/srv")
        await environment.exec("ln -s /etc/passwd out; ln -s ../x up; ln -s x in", "/logs/agent")
        commands = {
            "files": "stat -c %a /tmp /new; cat /new/note /srv/note",
            "traced": "set -x; : start; echo passed; : end",
            "variables": "echo $PLAIN $TASK_TOKEN",
            "entrypoint": "until [ -e /started ]; do sleep 0.01; done; cat /started",
        }
        seen = {
            name: (await environment.exec(command, timeout_sec=60)).stdout
            for name, command in commands.items()
        }
        try:
            await environment.exec(f"setsid nohup {SERVE} & sleep 600", timeout_sec=1)
        except RuntimeError as error:
            seen["timeout"] = str(error)
        seen["daemon"] = (await environment.exec("pgrep -cx tail")).stdout
        (self.logs_dir / "seen.json").write_text(json.dumps(seen))
