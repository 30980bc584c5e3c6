"""Private networks between real sandboxes, in a cluster that is on a network of the test's own."""

import io
import subprocess
from contextlib import ExitStack, closing
from ipaddress import IPv4Interface
from pathlib import Path

import dns.message
import dns.rcode
import pytest

import dsec
from dsec_events.api.wire import new_id
from dsec_events.model.private_networks import MAX_NETWORKS
from dsec_nodes.isolation.name_server import table_fd
from dsec_nodes.network import namespaces
from dsec_nodes.network.private.links import Bridge, Link, port_of
from tests.faults.restarts import agent_away, end, kill_proxies
from tests.network.test_sandboxes import blocked, fetch
from tests.network.world import CDN, MIRROR, NODE
from tests.remains import bridges
from tests.waiting import until


@pytest.fixture
def join(client):
    with ExitStack() as stack:
        yield lambda networks, image="busybox", **options: stack.enter_context(
            client.create(image, networks=networks, **options)
        )


def output(sandbox, command):
    result = sandbox.run(command, timeout=20)
    assert result.exit_code == 0, result
    return result.stdout


def serve(sandbox, text):
    """Have it answer every HTTP request on port 80 with `text`."""
    output(sandbox, f"mkdir /www; echo {text} >/www/index.html; httpd -h /www")
    return sandbox


def ask(sandbox, *queries):
    """Send DNS queries in order from one socket, and return the answer to the last."""
    for number, query in enumerate(queries):
        sandbox.write(f"/query{number}", query)
    script = f"""if 1:
        import socket, sys
        s = socket.socket(type=socket.SOCK_DGRAM)
        s.connect(("127.0.0.11", 53))
        for n in range({len(queries)}):
            s.send(query := open(f"/query{{n}}", "rb").read())
        while (answer := s.recv(4096))[:2] != query[:2]:
            pass
        sys.stdout.buffer.write(answer)
    """
    return dns.message.from_wire(output(sandbox, ["python3", "-c", script]))


def look_up(sandbox, name, kind="A"):
    return records_in(ask(sandbox, dns.message.make_query(name, kind, use_edns=0).to_wire()))


def records_in(answer):
    """The sorted records, or the name of the error."""
    if answer.rcode():
        return dns.rcode.to_text(answer.rcode())
    return sorted(str(record) for records in answer.answer for record in records)


def test_members_find_each_other_by_every_name(join):
    asker = join("front", "python", hostname="asker.example")
    web = serve(join({"front": {"aliases": ["My_Web", "pool"]}}, hostname="web"), "web")
    other = join({"back": {"aliases": ["unseen"]}, "front": {"aliases": ["pool"]}})
    address = web.info().addresses["front"]
    for name in (web.id, "web", "my_web", "MY_WEB", "web.front", address):
        assert fetch(other, name) == "web"
    assert look_up(asker, "mY_wEb") == [address]
    assert look_up(asker, "pool") == sorted([address, other.info().addresses["front"]])
    assert look_up(asker, "web", "AAAA") == []
    assert look_up(asker, "unseen") == look_up(asker, "example.test") == "NXDOMAIN"
    reverse = ".".join([*reversed(address.split(".")), "in-addr.arpa"])
    assert look_up(asker, reverse, "PTR") == [f"{web.id}.front."]
    own = "import socket as s; print(s.gethostname(), s.gethostbyname(s.gethostname()))"
    assert asker.run(["python3", "-c", own]).text.split() == [
        "asker.example",
        asker.info().addresses["front"],
    ]
    assert other.run("hostname -i").text.strip() == other.info().addresses["back"]
    assert f"inet {other.info().addresses['back']}/24" in other.run("ip a show eth0").text

    web.stop()
    assert look_up(asker, "web") == "NXDOMAIN"
    assert fetch(other, address) == "no route"
    heir = serve(join({"front": {"aliases": ["web"]}}), "heir")
    assert (heir.info().addresses["front"], fetch(other, "web")) == (address, "heir")


def test_an_answer_fits_one_datagram_and_bad_queries_harm_nothing(join, client):
    asker = join("many", "python")
    shared = ".".join(["x" * 60] * 4)
    members = client.create_many(17, "busybox", networks={"many": {"aliases": [shared]}})
    addresses = {each.info().addresses["many"] for each in members}
    answers = [look_up(asker, shared) for _ in range(4)]
    for each in members:
        each.stop()
    assert {len(each) for each in answers} == {15}
    assert set(answers[0]) < set().union(*answers) <= addresses

    good = dns.message.make_query(asker.id, "A", id=1).to_wire()
    bad = [b"\0\2" + good[2:size] for size in range(2, len(good), 5)]
    bad += [b"", b"\xff" * 2000, b"\0\2" + good[2:12] + b"\xc0\x0c\0\1\0\1"]
    bad += [b"\0\2" + good[2:12] + b"\x3f" * 600]
    assert len(ask(asker, *bad, good).answer) == 1


OVER_TCP = r"""
import os, socket, sys
connect = lambda: socket.create_connection(("127.0.0.11", 53))
idle = [connect() for _ in range(40)]
for junk in (b"\0", b"\0\0", b"\0\3bad", b"\0\x40short"):
    with connect() as s:
        s.sendall(junk)
with connect() as s:
    s.sendall(b"\xff\xff")
    assert s.recv(1) == b""
with connect() as s:
    s.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    for byte in open("/queries", "rb").read():
        s.send(bytes([byte]))
    s.shutdown(socket.SHUT_WR)
    sys.stdout.buffer.write(s.makefile("rb").read())
"""


def test_queries_over_tcp_get_the_same_answers_and_bad_streams_harm_nothing(join):
    asker = join("tcp", "python", network=["pypi.test"])
    names = [join("tcp").id, "pypi.test", "npm.test"]
    queries = (dns.message.make_query(name, "A").to_wire(prepend_length=True) for name in names)
    asker.write("/queries", b"".join(queries))
    stream, answers = io.BytesIO(output(asker, ["python3", "-c", OVER_TCP])), []
    while size := int.from_bytes(stream.read(2)):
        answers.append(records_in(dns.message.from_wire(stream.read(size))))
    assert answers == [look_up(asker, name) for name in names]
    assert [len(answers[0]), len(answers[1]), answers[2]] == [1, 1, "NXDOMAIN"]
    resolve = f"import socket; print(socket.gethostbyname({names[0]!r}))"
    by_libc = asker.run(["python3", "-c", resolve], env={"RES_OPTIONS": "use-vc"})
    assert by_libc.text.split() == answers[0]


@pytest.mark.parametrize("network", ["none", "open"])
def test_a_look_up_over_tcp_does_not_make_a_seed_a_server(client, network):
    command = ["nc", "127.0.0.11", "53", "-e", "true"]
    seed = {"image": "busybox", "networks": "net", "network": network, "command": command}
    with client.create_composition({"seed": seed}) as app:
        assert app["seed"].process("main").wait().exit_code == 0
        with app.fork(1)[0] as fork:
            assert fork["seed"].steps() == []


LISTEN = """
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("", 53))
s.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.1.2.3") + bytes(4))
open("/listening", "w")
for _ in range(4):
    data = s.recv(65536)
    print(data.strip().decode(), len(data))
"""
SEND = """
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
for to in ("listener", "10.5.0.255", "255.255.255.255", "239.1.2.3"):
    s.sendto(to.encode().ljust(5000), (to, 53))
"""


@pytest.mark.parametrize("policy", ["none", "open"])
def test_udp_broadcast_multicast_and_ping_pass(join, policy):
    network = {"lan": {"subnet": "10.5.0.0/24"}}
    listener = join(network, "python", hostname="listener", network=policy)
    listening = listener.start(["python3", "-c", LISTEN])
    until(lambda: listener.run("test -e /listening").exit_code == 0)
    output(join(network, "python", network=policy), ["python3", "-c", SEND])
    assert sorted(listening.wait().text.splitlines()) == [
        f"{to} 5000" for to in ("10.5.0.255", "239.1.2.3", "255.255.255.255", "listener")
    ]
    assert join("lan").run("ping -c1 listener").exit_code == 0


def test_each_member_keeps_its_own_policy(join, client):
    allowed = serve(join("lan", hostname="allowed", network=["pypi.test"]), "allowed")
    closed = join("lan")
    assert (fetch(allowed, "pypi.test"), fetch(allowed, "npm.test")) == (
        "pypi.test",
        "no such name",
    )
    assert (fetch(closed, "allowed"), fetch(closed, "pypi.test")) == ("allowed", "no such name")
    assert fetch(closed, CDN) == "no route"
    assert "permitted" in closed.run(f"ip route add {CDN} dev eth0", merge_output=True).text

    closed.set_network(["npm.test"])
    assert (fetch(closed, "npm.test"), fetch(closed, "allowed")) == ("npm.test", "allowed")
    assert f"src {closed.info().addresses['lan']}" in closed.run(f"ip route get {CDN}").text
    until(lambda: blocked(client, allowed).keys() == {"dns npm.test"})


def test_a_link_does_not_forward_in_a_namespace_that_does():
    """On a host that forwards, every new namespace starts that way."""
    interface, settings = IPv4Interface("10.0.0.2/24"), Path("/proc/sys/net/ipv4/conf")
    with closing(Bridge.create()) as bridge, namespaces.inside_new() as member:
        (settings / "all/forwarding").write_text("1")
        bridge.add_port(port_of(interface), member, "eth0", interface.ip)
        assert (settings / "eth0/forwarding").read_text() == "1\n"
        with closing(Link("eth0", interface)) as link:
            link.bring_up(is_first=True)
        assert (settings / "eth0/forwarding").read_text() == "0\n"


def test_a_subnet_opens_no_path_to_the_hosts_networks(join):
    def links():
        return subprocess.check_output("ip link; ip -4 address; ip -4 route", shell=True)

    before = links()
    subnets = {"a": {"subnet": "10.77.0.0/24"}, "b": {"subnet": "10.78.0.0/24"}}
    member = join(subnets, network="open")
    assert (fetch(member, NODE), fetch(member, MIRROR)) == ("no route", "no route")
    # A socket that is bound to the interface needs no route, but it causes no ARP either.
    assert member.run(f"ping -c1 -W1 -I eth0 {NODE}").exit_code == 1
    assert "FAILED" in member.run(f"ip neigh | grep {NODE}").text
    assert links() == before


def test_copies_of_a_task_and_other_projects_never_meet(client, join):
    services = {
        "app": {"image": "busybox", "networks": "default"},
        "db": {"image": "busybox", "networks": {"default": {"address": "10.9.0.2"}}},
    }
    client.create_project(project := f"p{new_id()[:8]}")
    with (
        client.create_composition(services) as one,
        dsec.Client(client.issue_credential(new_id(), job="copies")) as job,
        job.create_composition(services) as two,
        dsec.Client(client.issue_credential("own", project=project)) as stranger,
        stranger.create("busybox", networks={"default": {"address": "10.9.0.3"}}) as alone,
    ):
        ours = serve(join({"default": {"aliases": ["db"], "address": "10.9.0.2"}}), "project")
        serve(one["db"], "one"), serve(two["db"], "two")
        assert one["app"].info().addresses == two["app"].info().addresses == {"default": "10.9.0.3"}
        assert [fetch(each, "db") for each in (one["app"], two["app"], ours)] == [
            *("one", "two", "project")
        ]
        assert fetch(one["app"], two["db"].id) == fetch(alone, "db") == "no such name"
        assert fetch(alone, "10.9.0.2") == "no route"
        with pytest.raises(dsec.Unauthorized, match="outside a composition"):
            job.create("busybox", networks="default")
        with pytest.raises(dsec.Unauthorized, match="outside a composition"):
            two["app"].fork(1, networks="default")


def test_conflicts_are_errors_and_leave_nothing(join, client, cluster):
    first = join({"a": {"address": "10.1.0.5", "subnet": "10.1.0.0/16"}})
    for networks, words in [
        ({"a": {"address": "10.1.0.5"}}, f"{first.id} has the address 10.1.0.5"),
        ({"a": {"subnet": "10.2.0.0/24"}}, "the network a has 10.1.0.0/16"),
        ({"a": {}, "b": {"subnet": "10.1.2.0/24"}}, "their subnets overlap"),
    ]:
        with pytest.raises(dsec.InvalidRequest, match=words):
            join(networks)
    with pytest.raises(dsec.InvalidRequest, match="/proc"):  # after its networks were made
        join(["a", "new"], protect=["/proc"])
    twins = {"image": "busybox", "networks": {"n": {"address": "10.1.0.5"}}}
    with pytest.raises(dsec.InvalidRequest, match="y cannot join the network n: x has the address"):
        client.create_composition({"x": twins, "y": twins})
    most = join(["a", *map(str, range(MAX_NETWORKS - 1))])
    assert most.run(f"ping -c1 {first.id}").exit_code == 0
    assert sum(name.startswith("net:") for name in bridges(cluster)) == MAX_NETWORKS
    first.stop(), most.stop()
    assert bridges(cluster) == {}


def test_a_network_needs_neither_the_agent_nor_a_proxy(join, cluster, world):
    founder = join("lan")
    server = serve(join("lan", hostname="server"), "server")
    doomed = join(["own", "lan"], hostname="doomed")
    member, mark = join("lan", network=["pypi.test"]), new_id()
    founder.stop()
    reporter = join("lan", hostname="reporter", network=["*.pypi.test"])
    reporter.start(
        f"until nslookup -type=a {mark}.pypi.test; do sleep 0.05; done; "
        f"wget -qO- http://$(wget -qO- http://server/)-{mark}.pypi.test/"
    )
    agent = cluster.pid("node")
    [[init]] = [pids - {agent} for pids in bridges(cluster).values() if len(pids) == 2]
    with agent_away(cluster):
        end(init)
        world.publish(f"server-{mark}.pypi.test")
        world.publish(f"{mark}.pypi.test")
        until(lambda: f"http server-{mark}.pypi.test" in world.heard())
    until(lambda: doomed.info().state == "ended")
    assert fetch(member, "doomed") == "no such name"
    assert fetch(member, doomed.info().addresses["lan"]) == "no route"

    late = serve(join("lan", hostname="late"), "late")
    assert (fetch(member, "late"), fetch(late, "server")) == ("late", "server")
    assert kill_proxies(cluster)
    assert fetch(late, "server") == "server"
    assert (fetch(member, "pypi.test"), fetch(member, "server")) == ("pypi.test", "server")
    for each in (server, member, reporter, late):
        each.stop()
    assert bridges(cluster) == {}


def test_commands_get_no_descriptor_of_the_network(join):
    assert str(table_fd(0)) not in join("lan").run("ls /proc/self/fd").text.split()


def test_forks_graders_and_replays_keep_the_host_names_but_join_nothing(join, client, cluster):
    hosts = {"api.test": "10.1.2.3", "both": ["10.1.2.4", "::2"]}
    member = join("lan", hostname="box", extra_hosts=hosts)
    look = "hostname; ip -o link | wc -l; grep -c -e api.test -e both /etc/hosts"
    assert member.run(look).text.split() == ["box", "2", "3"]
    for call in (lambda: member.fork(1), lambda: member.grade("true")):
        with pytest.raises(dsec.InvalidRequest, match="is on a private network"):
            call()
    with member.fork(1, networks=[])[0] as alone, member.fork(1, networks="lan")[0] as joined:
        assert alone.run(look).text.split() == ["box", "1", "3"]
        assert joined.run(f"ping -c1 {member.id}").exit_code == 0
    assert member.grade(f'test "$(echo $({look}))" = "box 1 3"', networks=[]).reward == 1
    assert member.grade(f"ping -c1 {member.id}", networks="lan").reward == 1
    cluster.dsec("replay", member.id, check=False)
    query = "select serial from sandboxes where labels['dsec.replay_of'] = ?"
    [replay] = client.sql(query, [member.id])
    assert client.sql("from network_members where serial = ?", [replay["serial"]]) == []


def test_the_command_line_the_history_and_sql_show_members(client, cluster):
    id = new_id()
    flags = ["--private-network", "lan,alias=a,alias=b,address=10.3.0.9", "--hostname", "h"]
    cluster.dsec("create", "busybox", "--id", id, *flags, "--add-host", "x:10.3.0.1")
    assert "10.3.0.1\tx\n10.3.0.9\th\n" in cluster.dsec("exec", id, "cat", "/etc/hosts").stdout
    cluster.dsec("stop", id)
    assert "as 10.3.0.9 on lan" in cluster.dsec("history", id).stdout
    columns = "network, composition, address, names, joined_at < left_at as left"
    assert client.sql(f"select {columns} from network_members where sandbox_id = ?", [id]) == [
        {
            "network": "lan",
            "composition": None,
            "address": "10.3.0.9",
            "names": [id, "h", "a", "b"],
            "left": True,
        }
    ]
    assert "bridge and veth are present" in cluster.dsec("doctor", check=False).stdout
