"""mini-swe-agent's environment class: `dsec.harnesses.mini_swe_agent.DsecEnvironment`."""

import atexit
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

import dsec
from dsec.harnesses.extras import imports_of

with imports_of("mini-swe-agent"):
    from minisweagent.exceptions import Submitted
    from pydantic import Field

    from dsec import api_keys
    from dsec.default_limits import default_limits
    from dsec.harnesses import mini_batch
    from dsec.harnesses.docker import main_process, pull_source
    from dsec.harnesses.faults import FaultGuard
    from dsec.harnesses.mini_conversation import Conversation
    from dsec.harnesses.settings import Settings
    from dsec.images.builtin import warn_if_mistaken

__all__ = ["DsecConfig", "DsecEnvironment"]

_HARNESS = "mini-swe-agent"
_DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_KEEP_ALIVE = ("sleep", "2h")  # what the Docker environment gives to an ENTRYPOINT
_UNAME = ("system", "node", "release", "version", "machine")
_PROBE = 'command -v "$1" >/dev/null && for each in s n r v m; do uname -$each; done'

logger = logging.getLogger("minisweagent.environment")


class DsecConfig(Settings):
    """The settings of mini-swe-agent's Docker environment, and options of `Client.create`."""

    image: str = "python"
    """Under the SWE-bench runner, the instance's image takes its place, as it does for Docker."""
    cwd: str = ""
    """The working directory. By default, it is the image's."""
    forward_env: list[str] = Field(default=[])
    """Like `secrets`, but one that is not set is passed over, and a plain word is not masked."""
    timeout: float = Field(default=30, gt=0)
    interpreter: list[str] = Field(default=["bash", "-lc"], min_length=1)


class DsecEnvironment:
    """Runs mini-swe-agent's commands in a dsec sandbox.

    The sandbox is stopped by `cleanup`, on leaving `with`, when this object is garbage collected,
    or when the process exits.
    """

    def __init__(self, **settings: Any) -> None:
        if instance := mini_batch.join_runner():
            labels = settings.get("labels", {}) | {"task": instance.id}
            settings |= {"image": instance.image, "labels": labels}
        self.config = config = DsecConfig(**settings)
        self._guard = FaultGuard()
        self._client = client = _shared_client()
        arguments = config.arguments(client.job, harness=_HARNESS)
        ordinary, masked = api_keys.split_forwarded({*config.forward_env} - config.env.keys())
        arguments["env"] |= ordinary
        arguments["secrets"] |= {name: os.environ[name] for name in masked}
        if config.cwd:
            arguments["workdir"] = config.cwd
        image = client.pull_if_missing(config.image)
        warn_if_mistaken(config.image, image)
        if main := main_process(image, _KEEP_ALIVE):
            arguments |= main | {"healthcheck": "NONE"}  # `docker run` waits for none
        self.sandbox = client.create(config.image, arguments)
        """The SDK's handle: for `grade`, `snapshot` and files."""
        self._conversation = Conversation(self.sandbox)
        weakref.finalize(self, client.dropped.put, self.sandbox.id).atexit = False
        try:
            self._uname = self._probe()
        except BaseException:
            self.cleanup()
            raise

    def _probe(self) -> dict[str, str]:
        """Return the sandbox's `uname`.

        An image that cannot run commands fails here, and is not blamed on the agent.
        """
        program = self.config.interpreter[0]
        argv = ["/bin/sh", "-c", _PROBE, "sh", program]
        result = self.sandbox.run(argv, timeout=self.config.timeout)
        if result.exit_code:
            cause = result.stderr.decode(errors="replace").strip() or f"it has no {program}"
            raise dsec.InvalidRequest(
                f"cannot run commands in the image {self.config.image}: {cause}. "
                "Check `interpreter`, `user` and `cwd`."
            )
        return dict(zip(_UNAME, result.text.splitlines(), strict=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()

    def cleanup(self) -> None:
        """Stop the sandbox."""
        self._client.stop(self.sandbox.id)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run the action's command, and return its output and exit code.

        A fault of the platform is raised, now and by every later call, so no model sees it.
        """
        self._record_messages()
        timeout = timeout or self.config.timeout
        argv = [*self.config.interpreter, action.get("command", "")]
        try:
            with self._guard.call():
                result = self.sandbox.run(
                    argv,
                    cwd=cwd or None,
                    timeout=timeout,
                    timeout_kills="nothing",
                    merge_output=True,
                )
        except (dsec.InvalidRequest, UnicodeEncodeError) as error:  # such as a NUL from the model
            return _failure("", type(error).__name__, str(error))
        if result.outcome == "timed_out":
            return _failure(result.text, "TimeoutExpired", f"timed out after {timeout:g} seconds")
        first, _, submission = result.text.lstrip().partition("\n")
        if first.strip() == _DONE and result.exit_code == 0:
            if result.truncated:  # half a patch must not pass for the whole
                return _failure("", "OutputTooLong", f"{result.stdout_size:,} bytes are too many")
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": result.text, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return self.config.model_dump() | self._uname | kwargs

    def _record_messages(self) -> None:
        self._conversation.record(self, after_fault=self._guard.fault is not None)

    def serialize(self) -> dict[str, Any]:
        self._record_messages()  # an agent calls this after each turn, also its last
        config = {
            "environment": self.config.model_dump(mode="json", exclude_none=True),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        info: dict[str, Any] = {"config": config, "sandbox_id": self.sandbox.id}
        if (fault := self._guard.fault) is not None:
            info[mini_batch.FAULT] = f"{type(fault).__name__}: {fault}"
        return {"info": info}


def _failure(output: str, kind: str, message: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {message}",
        "extra": {"exception_type": kind, "exception": message},
    }


class _SharedClient:
    """A process's client. It stops its sandboxes, which mini-swe-agent's runners never do."""

    def __init__(self, pid: int) -> None:
        self.job = f"{_HARNESS}:{time.strftime('%Y%m%d-%H%M%S')}-{pid}"
        # The garbage collector runs in any thread, the client's own included, and so must not
        # wait for the client. It may put an id here, which another thread then stops.
        self.dropped: SimpleQueue[str] = SimpleQueue()
        self._client = dsec.Client()
        self._live: dict[str, dsec.Sandbox] = {}
        threading.Thread(target=self._reap, name="dsec-reaper", daemon=True).start()
        atexit.register(self._close, pid)

    def pull_if_missing(self, image: str) -> dsec.ImageInfo | None:
        """Return the image, pulled if need be, or `None` for a built-in one not made yet."""
        try:
            return self._client.inspect_image(image)
        except dsec.NotFound as missing:
            source = pull_source(image, missing)
        return self._client.import_image(source, image) if source else None

    def create(self, image: str, arguments: dict[str, Any]) -> dsec.Sandbox:
        status = None
        with suppress(dsec.Unauthorized):  # a job's credential may not ask
            status = self._client.status()
        limits = default_limits(status, arguments.get("backend"))
        sandbox = self._client.create(image, **limits | arguments)
        self._live[sandbox.id] = sandbox
        return sandbox

    def stop(self, id: str) -> None:
        if sandbox := self._live.get(id):
            with suppress(dsec.NotFound):  # it ended so long ago that it has been forgotten
                sandbox.stop()
            self._live.pop(id, None)

    def _reap(self) -> None:
        while True:
            try:
                self.stop(id := self.dropped.get())
            except dsec.Error as error:
                logger.warning("cannot stop sandbox %s: %s", id, error)

    def _close(self, pid: int) -> None:
        if pid != os.getpid():  # a child of fork() inherits what is to be done at exit
            return
        with self._client:
            for id in list(self._live):
                self.stop(id)


_clients: dict[int, _SharedClient] = {}
_clients_lock = threading.Lock()


def _shared_client() -> _SharedClient:
    """Return this process's client.

    Each process has its own, as a client does not survive fork().
    """
    with _clients_lock:
        if (pid := os.getpid()) not in _clients:
            _clients[pid] = _SharedClient(pid)
        return _clients[pid]
