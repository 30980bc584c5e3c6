"""`create`, `ls`, `pause`, `resume`, `stop` and `renew`."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any

import typer

import dsec
from dsec.oci import registry
from dsec.wording import origin
from dsec_cli import completion, output
from dsec_cli.commands import options
from dsec_cli.commands.images import telling_leaks
from dsec_cli.failures import describe
from dsec_events import wire

_PROGRESS_SECONDS = 0.5
_CALLS_AT_ONCE = 32
_ABANDON_TRIES = 10
_ABANDON_PAUSE_SECONDS = 0.1


def create(
    image: options.Image,
    layers: options.Layers = None,
    backend: options.Backend = None,
    cpus: options.Cpus = None,
    memory_mb: options.Memory = None,
    disk_mb: options.Disk = None,
    pids: options.Pids = None,
    env: options.Env = None,
    user: options.User = None,
    workdir: options.Workdir = None,
    job: options.Job = None,
    labels: options.Labels = None,
    network: options.Network = None,
    protect: options.Protect = None,
    hide: options.Hide = None,
    secrets: options.Secrets = None,
    lifetime: options.Lifetime = None,
    qos: options.Qos = None,
    retention: options.Retention = None,
    idle_timeout: Annotated[
        float | None, typer.Option(help="Idle seconds until it is stopped. Default: 3600.")
    ] = None,
    start_timeout: Annotated[
        float | None, typer.Option(help="Seconds to wait for quota and a node. Default: 300.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="With the same id and options, you get the same sandbox.")
    ] = None,
    json: output.Json = False,
) -> None:
    """Make a sandbox, and print its id once it runs.

    Example: dsec create python --layer repo:3 --memory-mb 2048
    """
    with dsec.Client() as client:
        sandbox = launch(
            client,
            image,
            layers=layers,
            backend=backend,
            cpus=cpus,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            pids=pids,
            env=options.pairs("--env", env),
            user=user,
            workdir=workdir,
            job=job,
            labels=options.pairs("--label", labels),
            network=options.network(network),
            protect=protect,
            hide=hide,
            secrets=options.secrets(secrets),
            lifetime=lifetime,
            qos=qos,
            retention=retention,
            idle_timeout=idle_timeout,
            start_timeout=start_timeout,
            id=id,
        )
        if json:
            output.print_json(sandbox.info())
        else:
            print(sandbox.id)


def launch(client: dsec.Client, image: str, id: str | None = None, **wishes: Any) -> dsec.Sandbox:
    """Create a sandbox, saying meanwhile what it waits for."""
    given = {name: value for name, value in wishes.items() if value is not None}
    chosen = wire.new_id() if id is None else id
    done = threading.Event()
    with output.progress() as report:
        pull_if_meant(client, image, report)
        watch = (client, chosen, report, done)
        threading.Thread(target=_report_waiting, args=watch, daemon=True).start()
        try:
            return client.create(image, id=chosen, **given)
        except (KeyboardInterrupt, SystemExit):
            if id is None:  # nobody has seen the id, so nobody else would stop it
                _abandon(client, chosen)
            raise
        finally:
            done.set()


def pull_if_meant(client: dsec.Client, image: str, report: Callable[[str], None]) -> None:
    """Fetch a missing image. A bare word, or a slip for a known name, is sent to no registry."""
    if not (registry.is_reference(image) and {":", "/"} & set(image)):
        return
    try:
        client.inspect_image(image)
    except dsec.NotFound as error:
        if error.reason == "absent" or registry.names_registry(image):
            with telling_leaks():
                client.import_image(registry.PREFIX + image, image, progress=report)


def _abandon(client: dsec.Client, id: str) -> None:
    """Stop a sandbox whose request may still be on its way into the log, or was never sent."""
    for _ in range(_ABANDON_TRIES):
        with suppress(dsec.NotFound):
            client.get(id).stop()
            return
        time.sleep(_ABANDON_PAUSE_SECONDS)


def _report_waiting(
    client: dsec.Client, id: str, report: Callable[[str], None], done: threading.Event
) -> None:
    while not done.wait(_PROGRESS_SECONDS):
        with suppress(dsec.Error):  # if it matters, `create` raises it too
            if (waiting := client.get(id).info().waiting) and not done.is_set():
                report(waiting)


def ls(
    job: Annotated[
        str | None, typer.Option(help="Only this job's.", autocompletion=completion.jobs)
    ] = None,
    state: Annotated[
        str | None, typer.Option(help="Only those in this state, such as running or ended.")
    ] = None,
    labels: options.Labels = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    json: output.Json = False,
) -> None:
    """List the sandboxes that have not ended, oldest first.

    Example: dsec ls --job run-7
    """
    with dsec.Client() as client:
        found = client.list_info(job=job, state=state, labels=options.pairs("--label", labels))
    if json:
        output.print_json(found)
    elif quiet:
        for info in found:
            print(info.id)
    else:
        output.print_table(
            ["ID", "STATE", "IMAGE", "JOB", "NODE", "REQUESTED", "NOTE"],
            [
                (
                    info.id,
                    info.state,
                    origin(info.image, info.layers, info.labels),
                    info.job,
                    info.node,
                    output.moment(info.requested_at),
                    info.end_reason or info.pause_reason or info.waiting or "",
                )
                for info in found
            ],
        )


def pause(ids: options.SandboxIds) -> None:
    """Freeze sandboxes and free their memory. A command wakes one, with its processes intact.

    Example: dsec pause 3f9c1a7e5b2d8c40
    """
    _change_each(ids, dsec.Sandbox.pause)


def resume(ids: options.SandboxIds) -> None:
    """Let paused sandboxes run again.

    Example: dsec resume 3f9c1a7e5b2d8c40
    """
    _change_each(ids, dsec.Sandbox.resume)


def stop(ids: options.SandboxIds) -> None:
    """End sandboxes, and print the id of each once it has ended.

    Example: dsec stop $(dsec ls --quiet --job run-7)
    """
    _change_each(ids, dsec.Sandbox.stop)


def _change_each(ids: list[str], change: Callable[[dsec.Sandbox], dsec.SandboxInfo]) -> None:
    failed = False
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool, dsec.Client() as client:
        for changing in [pool.submit(lambda id: change(client.get(id)), id) for id in ids]:
            try:
                print(changing.result().id)
            except dsec.Error as error:  # one bad id must not hold up the others
                output.say(describe(error))
                failed = True
    if failed:
        raise typer.Exit(1)


def renew(
    id: options.SandboxId,
    lifetime: Annotated[float, typer.Argument(metavar="SECONDS")],
    json: output.Json = False,
) -> None:
    """Let a sandbox live for so many seconds from now, and print its new deadline.

    Example: dsec renew 3f9c1a7e5b2d8c40 3600
    """
    with dsec.Client() as client:
        info = client.get(id).renew(lifetime)
    if json:
        output.print_json(info)
    else:
        print(output.moment(info.deadline))
