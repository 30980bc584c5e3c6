"""Private networks on the bare backend, so that the lab can run them on its kernel."""

from contextlib import ExitStack, closing
from dataclasses import replace

from dsec_events.api.assignments import AttemptRef
from dsec_events.model.private_networks import Attachment
from dsec_nodes.network.private.manager import PrivateNetworks
from tests.nodes.container.shell import output, run


def ref(params):
    return AttemptRef("default", params.name, 1, 1)


async def test_members_meet_and_another_agent_takes_their_network_over(backend, start_params):
    async def join(networks):
        params = start_params(networks={"lan": Attachment()})
        endpoints = await networks.reserve(ref(params), params.spec)
        box = await backend.start(replace(params, networks=endpoints.files()))
        await networks.connect(endpoints, box)
        return params, endpoints, box

    with (
        closing(PrivateNetworks()) as earlier,
        closing(PrivateNetworks()) as later,
        ExitStack() as stack,
    ):
        params, endpoints, first = await join(earlier)
        interfaces = endpoints.interfaces()
        await earlier.leave(endpoints)  # now only the init holds the network
        recovered = await later.recover(ref(params), params.spec, interfaces, {}, first)
        for _ in range(2):  # the second takes the place of the first
            other, endpoints, second = await join(later)
            assert "(172.18.0.3)" in await output(first, f"ping -c1 {other.name}")
            await output(second, f"ping -c1 {params.name}")
            stack.enter_context(second.network_namespace())  # its link lingers, as for a socket
            await second.destroy()
            await later.leave(endpoints)
            assert "bad address" in (await run(first, f"ping -c1 {other.name}")).text
        await later.leave(recovered)
