"""Networks that outlive their members or are joined later, and labels on networks and volumes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.cluster import Cluster, until
from tests.hosts import Deployment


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


def test_a_running_sandbox_joins_and_leaves_a_network(client):
    def reaches(sandbox, name):
        return sandbox.run(f"ping -c1 -W1 {name}").exit_code == 0

    with (
        client.create("busybox", networks="later", hostname="first") as first,
        client.create("busybox", network="open") as second,
    ):
        assert not reaches(second, "first")
        address = second.join_network("later", aliases=["second"])
        assert second.info().addresses == {"later": address}
        assert (reaches(second, "first"), reaches(first, "second")) == (True, True)
        with pytest.raises(dsec.Conflict, match="already on"):
            second.join_network("later")
        second.join_network("other", address="10.9.0.7")
        with pytest.raises(dsec.InvalidRequest, match=r"has the address 10\.9\.0\.7"):
            first.join_network("other", address="10.9.0.7")

        first.leave_network("later")
        assert (reaches(second, "first"), reaches(first, address)) == (False, False)
        assert "eth0" not in first.run("ip link").text
        with pytest.raises(dsec.NotFound, match="is not on"):
            first.leave_network("later")
        first.join_network("later", aliases=["again"])
        assert reaches(second, "again")

        query = "select list_contains(names, 'again') as again, left_at is null as stays"
        query += " from network_members where sandbox_id = ? order by joined_at"
        assert client.sql(query, [first.id]) == [
            {"again": False, "stays": False},
            {"again": True, "stays": True},
        ]
        kinds = [each.kind for each in client.history(first.id).events]
        assert kinds[-2:] == ["network_left", "network_joined"]


@pytest.mark.slow
def test_a_join_waits_to_learn_the_node_of_a_member_that_has_not_started(client):
    url = client.create_project("joining", sandboxes=1)
    with dsec.Client(url) as own, own.create("busybox") as joiner, ThreadPoolExecutor() as threads:
        own.create_network("unplaced")
        threads.submit(own.create, "busybox", networks="unplaced")  # it waits for quota
        (waiting,) = until(lambda: own.get_network("unplaced").members)
        join = threads.submit(joiner.join_network, "unplaced")
        until(lambda: joiner.id in own.get_network("unplaced").members)
        with pytest.raises(TimeoutError):
            join.result(0.5)
        own.get(waiting).stop()
        assert join.result() == joiner.info().addresses["unplaced"]
    client.remove_project("joining")


@pytest.mark.slow
def test_a_joined_network_outlives_the_node_agent():
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        first = client.create("busybox", networks=["left", "kept"])
        second, third = client.create_many(2, "busybox")
        first.leave_network("left")
        for each in (first, second):
            each.join_network("later", aliases=[f"later-{each.id}"])
        cluster.kill("node")
        third.join_network("later")
        third.join_network("kept")
        for name in (f"later-{first.id}", f"later-{second.id}", f"{first.id}.kept"):
            assert third.run(f"ping -c1 -W1 {name}").exit_code == 0
        assert first.info().addresses.keys() == {"kept", "later"}


@pytest.mark.slow
def test_a_sandbox_cannot_join_a_network_that_is_on_another_node():
    with Deployment(servers=1) as deployment:
        client = deployment.client
        member = client.create("busybox", networks="far")
        deployment.add_node("w1")
        client.drain_node(member.info().node)
        other = client.create("busybox")
        with pytest.raises(dsec.InvalidRequest, match="is on node w1, and the network far on"):
            other.join_network("far")
        member.leave_network("far")
        other.join_network("far")
        assert client.get_network("far").nodes == ("w1",)


@pytest.mark.slow
def test_the_commands_declare_join_leave_and_remove_a_network(cluster, client):
    cluster.dsec("network", "create", "typed", "--subnet", "10.6.0.0/24", "--label", "a=b")
    with client.create("busybox") as sandbox:
        assert cluster.dsec("network", "join", "typed", sandbox.id).stdout == "10.6.0.2\n"
        assert "10.6.0.0/24" in cluster.dsec("network", "ls").stdout
        cluster.dsec("network", "leave", "typed", sandbox.id)
        assert "as 10.6.0.2 on typed" in cluster.dsec("history", sandbox.id).stdout
        cluster.dsec("network", "rm", "typed")
        replayed = cluster.dsec("replay", sandbox.id, check=False)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert "typed" not in [each.name for each in client.list_networks()]
