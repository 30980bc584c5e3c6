"""What the dashboard shows of a running command."""

import asyncio

from msgspec.structs import replace

from dsec._transport.node_client import NodeClient
from dsec_cli.dashboard.panels import contents
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source


def test_a_secret_is_withheld_also_if_the_node_does_not_say_that_it_has_any(
    cluster, client, monkeypatch
):
    step_state = NodeClient.step_state

    async def as_of_an_older_node(*arguments):
        return replace(await step_state(*arguments), has_secrets=False)

    async def opened(sandbox):
        source = Source(lambda: cluster.url)
        try:
            (row,) = await source.sql("select serial from sandboxes where id = ?", sandbox.id)
            return await contents.step(source, View(serial=row["serial"], step=1))
        finally:
            await source.aclose()

    def shown(**options):
        with client.create("busybox", **options) as sandbox:
            next(sandbox.start("echo $WORDS; sleep 600").stream())
            with monkeypatch.context() as patch:
                patch.setattr(NodeClient, "step_state", as_of_an_older_node)
                return asyncio.run(opened(sandbox))

    assert shown(env={"WORDS": "plain"})["so_far"] == {"stdout": "plain\n"}
    assert "correct-horse" not in str(reply := shown(secrets={"WORDS": "correct-horse"}))
    assert "has secrets" in reply["withheld"]
