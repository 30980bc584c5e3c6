"""The `gateway` command."""

import asyncio
import logging
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import dsec
from dsec._transport.discovery import cluster_url
from dsec.blocking import Portal
from dsec.default_limits import MODEST_MEMORY_MB, default_limits
from dsec_cli import output
from dsec_cli.commands import options
from dsec_cli.commands.launching import launch
from dsec_gateways.sandbox_fusion.languages import LANGUAGES
from dsec_gateways.sandbox_fusion.runner import Runner

DEFAULT_IMAGE = "python-science"

CodeImages = Annotated[
    list[str] | None,
    typer.Option(
        "--code-image",
        metavar="[LANGUAGE=]IMAGE",
        help=f"The image for /run_code, or for one language. Repeats. Default: {DEFAULT_IMAGE}.",
    ),
]


def gateway(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, show_default=False, help="The port. Default: any free one."),
    ] = 0,
    socket: Annotated[
        Path | None,
        typer.Option(help="The socket for Docker's API. Default: one in a private folder."),
    ] = None,
    code_images: CodeImages = None,
    job: options.Job = None,
    json: output.Json = False,
) -> None:
    """Serve Docker's, E2B's and SandboxFusion's APIs, and print the variables to set.

    It serves until Ctrl-C. Anyone who has the variables can run code in the project. Their secrets
    come from DSEC_GATEWAY_TOKEN, or else are random. A restart keeps them, and the URLs.

    Example: dsec gateway --port 8080 --code-image cpp=gcc:14
    """
    from dsec_gateways import profile, server  # aiohttp would slow every other command
    from dsec_gateways.docker import api as docker
    from dsec_gateways.e2b import api as e2b
    from dsec_gateways.sandbox_fusion import api

    given_token = server.Token(text) if (text := os.environ.get("DSEC_GATEWAY_TOKEN")) else None
    chosen = dict(each.rpartition("=")[::2] for each in code_images or [])
    images = _images_by_language(chosen)
    with dsec.Client() as checking:
        memory_mb = _default_memory_mb(checking)
        for image in sorted(set(chosen.values())):  # a wrong one fails here, and not as a reward
            launch(checking, image, backend="function", memory_mb=memory_mb, job=job).stop()
    _raise_open_files_limit()
    logging.getLogger("dsec_gateways").addHandler(_SayHandler())
    client = dsec.AsyncClient()

    async def serve() -> None:
        with profile.claimed(cluster_url(), job, host, port, socket) as own:
            listener, saved_token = own.listen(host, port)
            token = given_token or saved_token
            url_token = given_token or server.Token(token.derive("run_code"))  # verl logs its URL
            application = api.application(Runner(client, images, memory_mb, job), url_token)
            e2b.add_to(application, client, job, token)
            docker_api, path = docker.application(client, job), socket or own.socket
            async with (
                server.serving(application, listener) as origin,
                server.serving_privately(docker_api, path) as docker_host,
            ):
                variables = {
                    "DOCKER_HOST": docker_host,
                    "DOCKER_BUILDKIT": "0",
                    **e2b.variables(origin, token),
                    "SANDBOX_FUSION_URL": api.url(origin, url_token),
                }
                _print_variables(variables, json)
                await asyncio.Future()

    portal = Portal()  # a thread of its own, so that no signal arrives in the middle of a request
    try:
        portal.wait(serve())
    finally:
        portal.close(client.close)


def _images_by_language(given: dict[str, str]) -> dict[str, str]:
    chosen = dict(given)
    default = chosen.pop("", DEFAULT_IMAGE)
    if unknown := sorted(chosen.keys() - LANGUAGES.keys()):
        raise dsec.InvalidRequest(
            f"--code-image knows no language `{unknown[0]}`; it knows {', '.join(LANGUAGES)}"
        )
    return dict.fromkeys(LANGUAGES, default) | chosen


def _default_memory_mb(client: dsec.Client) -> int:
    """The limit for a request that sets none. It is less where a node or the quota is small."""
    status = None
    with suppress(dsec.Unauthorized):  # a job's credential may not ask
        status = client.status()
    return min(MODEST_MEMORY_MB, int(default_limits(status, "function")["memory_mb"]))


def _raise_open_files_limit() -> None:
    """Each waiting request holds a connection, and one that is dropped counts as a failed test."""
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _print_variables(variables: dict[str, str], json: bool) -> None:
    if json:
        output.print_json(variables)
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}", flush=True)


class _SayHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.say(self.format(record))
