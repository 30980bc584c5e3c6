"""The `volume` commands, and the options that mount volumes and tmpfs in a sandbox."""

import re
from typing import Annotated, Any

import typer

import dsec
from dsec_cli import output, units
from dsec_cli.commands import options
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.volumes import DEFAULT_SIZE_MB

Volumes = Annotated[
    list[str] | None,
    typer.Option(
        "--volume", "-v", metavar="NAME:PATH[:ro]", help="Mount a volume, or NAME/SUBPATH. Repeats."
    ),
]
Tmpfs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH[:OPTIONS]", help="Mount a tmpfs, such as /run:size=64m,exec. Repeats."
    ),
]
Shm = Annotated[
    int | None, typer.Option(help="The size of /dev/shm, in MiB. Default: half of the memory.")
]
ReadOnly = Annotated[
    bool | None, typer.Option("--read-only", help="Make the root file system read-only.")
]

_TMPFS_OPTION = re.compile(r"size=(\d+)([mg])|mode=([0-7]+)|(uid|gid)=(\d+)|(no)?exec", re.I)


def create(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    size_mb: Annotated[int, typer.Option(help="Its size limit, in MiB.")] = DEFAULT_SIZE_MB,
    layer: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Start as a copy of this layer.")
    ] = None,
    labels: options.Labels = None,
    json: output.Json = False,
) -> None:
    """Create a volume: a folder that outlives the sandboxes that mount it.

    Example: dsec volume create pip --size-mb 2048
    """
    with dsec.Client() as client:
        info = client.create_volume(
            name, size_mb=size_mb, layer=layer, labels=options.pairs("--label", labels)
        )
    if json:
        output.print_json(info)
    else:
        print(info.name)


def ls(json: output.Json = False) -> None:
    """List the project's volumes, and the published directories that it may mount.

    Example: dsec volume ls
    """
    with dsec.Client() as client:
        found = client.list_volumes()
    if json:
        output.print_json(found)
        return
    output.print_table(
        ["VOLUME", "KIND", "SIZE", "NODES", "SANDBOXES", "CREATED"],
        [
            (
                each.name,
                each.kind if each.writable else f"{each.kind}, read-only",
                each.size_mb and units.size(each.size_mb << 20),
                ", ".join(each.nodes) or None,
                each.sandboxes,
                output.local_time(each.created_at),
            )
            for each in found
        ],
    )


def rm(names: Annotated[list[str], typer.Argument(metavar="NAME")]) -> None:
    """Remove volumes, with their files.

    Example: dsec volume rm pip
    """
    with dsec.Client() as client:
        for name in names:
            client.remove_volume(name)


def parse_volumes(items: list[str]) -> dict[str, str]:
    """Turn Docker's `NAME:PATH[:OPTIONS]` into the SDK's `{PATH: "NAME[:OPTIONS]"}`."""
    found = {}
    for item in items:
        source, _, rest = item.partition(":")
        target, colon, flags = rest.partition(":")
        if not target or target in found:
            raise InvalidRequest(f"--volume takes NAME:PATH, once for each path, and got `{item}`")
        found[target] = source + colon + flags
    return found


def parse_tmpfs(items: list[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for item in items:
        target, _, flags = item.partition(":")
        settings = found[target] = {}
        for option in filter(None, flags.split(",")):
            if (match := _TMPFS_OPTION.fullmatch(option)) is None:
                raise InvalidRequest(
                    f"--tmpfs takes size=64m, mode=1777, uid=N, gid=N and exec, and got `{option}`"
                )
            size, unit, mode, owner, id, no_exec = match.groups()
            if size:
                settings["size_mb"] = int(size) * (1024 if unit in "gG" else 1)
            elif mode:
                settings["mode"] = int(mode, 8)
            elif owner:
                settings[owner.lower()] = int(id)
            else:
                settings["exec"] = not no_exec
    return found
