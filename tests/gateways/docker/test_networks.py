"""Networks through docker-py."""

import pytest
from docker.errors import APIError, NotFound
from docker.types import IPAMConfig, IPAMPool


@pytest.fixture
def start(engine):
    started = []

    def start(**options):
        started.append(engine.containers.run("busybox", "sleep 600", detach=True, **options))
        return started[-1]

    yield start
    for each in started:
        each.remove(force=True)


def reaches(client, container, name):
    return client.get(container.id).run(f"ping -c1 -W1 {name}").exit_code == 0


def has_egress(client, container):
    return "default" in client.get(container.id).run("ip route").text


def test_containers_on_a_network_find_each_other_by_name(engine, client, start):
    ipam = IPAMConfig(pool_configs=[IPAMPool("10.5.0.0/24")])
    network = engine.networks.create("shop", ipam=ipam, internal=True, labels={"of": "shop"})
    endpoint = engine.api.create_endpoint_config(aliases=["db"], ipv4_address="10.5.0.9")
    database = start(name="shop-db", network="shop", networking_config={"shop": endpoint})
    link = engine.api.create_endpoint_config(links={"shop-db": "linked"})
    web = start(network="shop", networking_config={"shop": link})
    assert all(reaches(client, web, name) for name in ("shop-db", "db", "linked"))
    assert not has_egress(client, web)

    (listed,) = engine.networks.list(filters={"label": "of=shop"}, greedy=True)
    assert (listed.id, listed.attrs["Internal"]) == (network.id, True)
    assert listed.attrs["Containers"][database.id]["IPv4Address"] == "10.5.0.9/24"
    assert engine.containers.list(filters={"network": "shop"}) == [web, database]
    with pytest.raises(APIError, match="already exists"):
        engine.networks.create("shop")
    assert engine.networks.prune({"label": "of"}) == {"NetworksDeleted": None}
    database.kill()
    with pytest.raises(APIError, match="has active endpoints"):
        network.remove()
    web.kill()
    engine.networks.get(network.short_id).remove()
    with pytest.raises(NotFound, match="network shop not found"):
        engine.networks.get("shop")


def test_a_running_container_is_connected_and_disconnected(engine, client, start):
    network = engine.networks.create("joined", internal=True)
    member, other = start(network=network.id), start()
    network.connect(other, aliases=["late"])
    other.reload()
    joined = other.attrs["NetworkSettings"]["Networks"]
    assert joined.keys() == {"bridge", "joined"}
    assert reaches(client, member, "late")
    assert reaches(client, member, joined["joined"]["IPAddress"])
    with pytest.raises(APIError, match="already exists in network joined"):
        network.connect(other)

    engine.networks.get("bridge").connect(member)
    assert has_egress(client, member)
    engine.networks.get("bridge").disconnect(other)
    assert client.get(other.id).steps()[-2].action.network == "none"
    network.disconnect(other)
    assert not reaches(client, member, "late")
    network.disconnect(member)
    client.create_network("dsecs-own")
    assert "joined" in engine.networks.prune()["NetworksDeleted"]
    engine.networks.get("dsecs-own").remove()


def test_what_a_network_cannot_be_is_refused(engine):
    for options, cause in [
        ({"driver": "overlay"}, "Driver"),
        ({"enable_ipv6": True}, "EnableIPv6"),
        ({"options": {"com.docker.network.bridge.enable_icc": "false"}}, "enable_icc"),
        ({"ipam": IPAMConfig(pool_configs=[IPAMPool("10.0.0.0/33")])}, "33"),
    ]:
        with pytest.raises(APIError, match=f"400.*{cause}"):
            engine.networks.create("refused", **options)
    with pytest.raises(APIError, match="pre-defined network"):
        engine.networks.get("none").remove()
    for network, cause in [("absent", "not found"), (engine.networks.get("host").id, "not shared")]:
        with pytest.raises(APIError, match=f"400.*{cause}"):
            engine.containers.create("busybox", "true", network=network)
