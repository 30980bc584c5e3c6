"""The `image` commands: `import`, `agent`, `ls`, `inspect`, `tag`, `rm` and `gc`."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import dsec
from dsec.images.layers import LeakWarning
from dsec.images.oci import registry
from dsec_cli import completion, output, units

Scrub = Annotated[bool, typer.Option("--scrub", help="Strip git history that HEAD does not reach.")]


@contextmanager
def reporting_leaks() -> Iterator[None]:
    """Catch the SDK's warnings about an image, and print them in the CLI's words afterwards."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LeakWarning)
        yield
    for warning in (each.message for each in caught):
        if not isinstance(warning, LeakWarning):
            output.say(f"warning: {warning}")
            continue
        for leak in warning.image.leaks:
            output.say(f"warning: {warning.image.name}: {leak}")
        if not warning.scrubbed:
            output.say("an agent could find answers there. To remove them, add --scrub")


def import_(
    source: Annotated[
        str,
        typer.Argument(
            help="A registry reference, an OCI layout, `docker save` file, folder or tar file."
        ),
    ],
    name: Annotated[
        str | None, typer.Argument(help="The image's name. Default: the registry reference.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Place the content here, as a layer for `--layer`."),
    ] = None,
    owner: Annotated[
        str | None, typer.Option(metavar="UID[:GID]", help="Who owns a folder's or tar's files.")
    ] = None,
    disk: Annotated[
        bool, typer.Option("--disk", help="Import a bootable disk, raw or qcow2, for `vm`.")
    ] = False,
    scrub: Scrub = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Also store layers that the cluster already has.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Import an image or a layer, and print its name.

    Example: dsec image import ./repo repo:3 --at /repo
    """
    if name is None:
        name = source.removeprefix(registry.PREFIX)
        if disk or os.path.lexists(source) or not registry.is_reference(name):
            raise dsec.InvalidRequest(f"give it a name: dsec image import {source} NAME")
    with reporting_leaks(), dsec.Client() as client, output.progress() as report:
        image = client.import_image(
            source,
            name,
            at=at,
            owner=owner,
            disk=disk,
            scrub=scrub,
            no_cache=no_cache,
            progress=report,
        )
    if json:
        output.print_json(image)
    else:
        print(image.name)


def agent(folder: Annotated[Path, typer.Argument(help="Created if it is missing.")]) -> None:
    """Copy out the guest agent's two programs, which let your own VM disk run commands.

    Example: dsec image agent ./rootfs/usr/local/bin
    """
    from dsec_nodes.isolation.launcher import INIT
    from dsec_nodes.machine.kernel import GUEST_AGENT

    if not GUEST_AGENT.exists():
        raise dsec.Unavailable("this dsec has no programs for guests; use one on x86_64 Linux")
    folder.mkdir(parents=True, exist_ok=True)
    for program in (GUEST_AGENT, INIT):
        print(shutil.copy(program, folder))
    output.say(f"have the guest run `{GUEST_AGENT.name} --agent` as root when it boots")


def ls(json: output.Json = False) -> None:
    """List the project's images, and the built-in ones that have been built.

    Example: dsec image ls
    """
    with dsec.Client() as client:
        images = client.list_images()
    if json:
        output.print_json(images)
        return
    output.print_table(
        ["NAME", "SIZE", "LAYERS", "MADE", "BUILT-IN"],
        [
            (i.name, units.size(i.size), len(i.layers), output.local_time(i.tagged_at), i.builtin)
            for i in images
        ],
    )


def inspect(
    name: Annotated[str, typer.Argument(autocompletion=completion.images)],
    json: output.Json = False,
) -> None:
    """Show an image's layers, the defaults that its commands run with, and its leaks.

    Example: dsec image inspect busybox
    """
    with dsec.Client() as client:
        image = client.inspect_image(name)
    if json:
        output.print_json(image)
        return
    output.print_fields(
        {
            "name": image.name,
            "built-in": image.builtin,
            "size": units.size(image.size),
            "made": output.local_time(image.tagged_at),
            "layers": " ".join(image.layers),
            "disk": image.disk,
            "env": image.env,
            "user": image.user,
            "workdir": image.workdir,
            "entrypoint": image.entrypoint,
            "cmd": image.cmd,
            "volumes": image.volumes or None,
            "healthcheck": image.healthcheck and image.healthcheck.test,
            "stop signal": image.stop_signal,
            "onbuild": image.onbuild or None,
            "labels": image.labels or None,
            "exposed ports": " ".join(image.exposed_ports) or None,
            "leaks": " ".join(image.leaks) or None,
        }
    )


def tag(
    source: Annotated[str, typer.Argument(autocompletion=completion.images)],
    target: Annotated[str, typer.Argument(help="The new name. It is moved if it exists.")],
    json: output.Json = False,
) -> None:
    """Give an image another name, and print that name.

    Example: dsec image tag busybox base:1
    """
    with dsec.Client() as client:
        image = client.tag_image(source, target)
    if json:
        output.print_json(image)
    else:
        print(image.name)


def rm(
    names: Annotated[list[str], typer.Argument(metavar="NAME", autocompletion=completion.images)],
) -> None:
    """Remove image names. Sandboxes that use the images are not affected.

    Example: dsec image rm repo:3
    """
    with dsec.Client() as client:
        for name in names:
            print(client.remove_image(name).name)


def gc(
    unused_for: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Also delete layers that only histories need, if unused for this long.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, but delete nothing.")] = False,
    json: output.Json = False,
) -> None:
    """Delete the layers that no name, sandbox or history needs. It is safe while work runs.

    Example: dsec image gc --unused-for 604800
    """
    with dsec.Client() as client, warnings.catch_warnings(record=True) as notes:
        layers = client.collect_layers(unused_for=unused_for, dry_run=dry_run)
    for note in notes:
        output.say(str(note.message))
    if json:
        output.print_json(layers)
        return
    size = units.size(sum(layer.size for layer in layers))
    print(f"{'would delete' if dry_run else 'deleted'} {len(layers)} layer(s), {size}")
