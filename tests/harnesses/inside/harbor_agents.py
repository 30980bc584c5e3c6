"""Agents for `harbor run --agent harbor_agents:NAME`."""

import json
import tempfile
from pathlib import Path

from harbor.agents.nop import NopAgent


class Prober(NopAgent):
    """Uses the environment as installed agents do, and saves what it saw."""

    async def run(self, instruction, environment, context):
        if "stop" in instruction:
            await environment.sandbox.stop()
            await environment.exec("true")
        if "overrun" in instruction:
            await environment.exec("sleep 600")
        with tempfile.TemporaryDirectory() as private:
            Path(private, "note").write_text("hello")
            await environment.upload_dir(private, "/tmp")
            await environment.upload_dir(private, "/new")
            await environment.upload_file(Path(private, "note"), "/srv")
        await environment.exec("ln -s /etc/passwd out; ln -s ../x up; ln -s x in", "/logs/agent")
        commands = {
            "files": "stat -c %a /tmp /new; cat /new/note /srv/note",
            "variables": "echo $PLAIN $TASK_TOKEN",
            "entrypoint": "until [ -e /started ]; do sleep 0.01; done; cat /started",
        }
        seen = {
            name: (await environment.exec(command, timeout_sec=60)).stdout
            for name, command in commands.items()
        }
        try:
            await environment.exec("sleep 600", timeout_sec=1)
        except RuntimeError as error:
            seen["timeout"] = str(error)
        (self.logs_dir / "seen.json").write_text(json.dumps(seen))
