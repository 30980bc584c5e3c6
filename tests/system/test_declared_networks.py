"""Networks that outlive their members, and labels on networks and volumes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec


def test_a_declared_network_keeps_its_subnet_and_labels_until_it_is_removed(client):
    made = client.create_network("declared", subnet="10.7.0.0/24", labels={"a": "b'c"})
    with pytest.raises(dsec.Conflict, match="network declared exists"):
        client.create_network("declared")
    with pytest.raises(dsec.InvalidRequest, match=r"has the subnet 10\.7\.0\.0/24, not 10\.8"):
        client.create("busybox", networks={"declared": {"subnet": "10.8.0.0/24"}})
    with client.create("busybox", networks=["declared", "implied"]) as member:
        assert "10.7.0.2/24" in member.run("ip address show eth0").text
        found = {each.name: each for each in client.list_networks()}
        assert (found["declared"].members, found["implied"].id) == ({member.id: "10.7.0.2"}, None)
        with pytest.raises(dsec.Conflict, match=f"First stop {member.id}"):
            client.remove_network("declared")
        with pytest.raises(dsec.Conflict, match=f"as sandbox {member.id} is on it"):
            client.create_network("implied")
    assert client.get_network("declared") == made
    client.remove_network("declared")
    with pytest.raises(dsec.NotFound, match="no network declared"):
        client.get_network("declared")
    query = (
        "select subnet, network_labels['a'] as a, removed_at >= created_at as gone from networks"
    )
    rows = client.sql(f"{query} where network = 'declared'")
    assert rows == [{"subnet": "10.7.0.0/24", "a": "b'c", "gone": True}]


def test_networks_that_are_declared_at_once_get_subnets_of_their_own(client):
    names = [f"at-once-{number}" for number in range(16)]
    with ThreadPoolExecutor(len(names)) as threads:
        assert len({each.subnet for each in threads.map(client.create_network, names)}) == 16
        list(threads.map(client.remove_network, names))
    with pytest.raises(dsec.InvalidRequest, match="loopback"):
        client.create_network("loop", subnet="127.1.0.0/24")


def test_a_volume_keeps_its_labels(client):
    client.create_volume("labelled", size_mb=8, labels={"a": "b"})
    assert client.get_volume("labelled").labels == {"a": "b"}
    with pytest.raises(dsec.Conflict, match="with other labels"):
        client.create_volume("labelled", size_mb=8)
    client.remove_volume("labelled")
    query = "select volume_labels['a'] as a from volumes where name = 'labelled'"
    assert client.sql(query) == [{"a": "b"}]
