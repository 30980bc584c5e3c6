"""The `network` commands."""

from typing import Annotated

import typer

import dsec
from dsec_cli import output
from dsec_cli.commands import options


def create(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    subnet: Annotated[
        str | None, typer.Option(metavar="CIDR", help="Its addresses. Default: a free /24.")
    ] = None,
    labels: options.Labels = None,
    json: output.Json = False,
) -> None:
    """Declare a private network, so that it keeps a subnet and labels while it has no members.

    Example: dsec network create shop --subnet 10.1.0.0/24
    """
    with dsec.Client() as client:
        info = client.create_network(name, subnet=subnet, labels=options.pairs("--label", labels))
    if json:
        output.print_json(info)
    else:
        print(info.name)


def ls(json: output.Json = False) -> None:
    """List the private networks that are declared or have members.

    Example: dsec network ls
    """
    with dsec.Client() as client:
        found = client.list_networks()
    if json:
        output.print_json(found)
        return
    output.print_table(
        ["NETWORK", "SUBNET", "NODES", "SANDBOXES", "CREATED"],
        [
            (
                each.name,
                each.subnet,
                ", ".join(each.nodes) or None,
                len(each.members),
                output.local_time(each.created_at),
            )
            for each in found
        ],
    )


def rm(names: Annotated[list[str], typer.Argument(metavar="NAME")]) -> None:
    """Remove declared networks.

    Example: dsec network rm shop
    """
    with dsec.Client() as client:
        for name in names:
            client.remove_network(name)


def join(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    id: options.SandboxId,
    aliases: Annotated[
        list[str] | None, typer.Option("--alias", help="A further name there. Repeats.")
    ] = None,
    address: Annotated[str | None, typer.Option(metavar="IP", help="A fixed address.")] = None,
) -> None:
    """Join a running sandbox to a private network, and print its address there.

    Example: dsec network join shop 3f9c1a7e5b2d8c40 --alias db
    """
    with dsec.Client() as client:
        sandbox = options.sandbox(client, id)
        print(sandbox.join_network(name, aliases=aliases or (), address=address))


def leave(name: Annotated[str, typer.Argument(metavar="NAME")], id: options.SandboxId) -> None:
    """Take a running sandbox off a private network.

    Example: dsec network leave shop 3f9c1a7e5b2d8c40
    """
    with dsec.Client() as client:
        options.sandbox(client, id).leave_network(name)
