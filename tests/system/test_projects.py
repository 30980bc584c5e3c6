"""Real projects on one real server: what each can do, and what it cannot do to another."""

import asyncio
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from urllib.parse import urlsplit

import nats
import pytest

import dsec
from dsec_cluster import nats_server
from dsec_cluster.home import Home
from dsec_events.api import subjects, wire
from dsec_events.log.stream import EVENTS, TRAJECTORIES, Stream
from dsec_events.transport.bus import Bus
from tests.cluster import Cluster
from tests.waiting import eventually, until


class Tenant(dsec.Client):
    def __init__(self, parent, **quota):
        self.name = f"p{wire.new_id()}"
        self.url = parent.create_project(self.name, **quota)
        super().__init__(self.url)


@pytest.fixture(scope="module")
def tenants(cluster):
    with dsec.Client(cluster.url) as root, Tenant(root) as alice, Tenant(root) as bob:
        yield alice, bob
        root.remove_project(alice.name)
        root.remove_project(bob.name)


@pytest.fixture
async def bobs_bus(tenants):
    bus = await Bus.connect(tenants[1].url)
    yield bus
    await bus.close()


async def logged(cluster):
    """Every byte of both streams."""
    platform = await Bus.connect(Home(cluster.home).load().platform_url)
    found = []
    try:
        for stream in (Stream(platform, EVENTS), Stream(platform, TRAJECTORIES)):
            if end := await stream.end():
                async with aclosing(stream.follow(0)) as records:
                    async for record in records:
                        found.append(record.data)
                        if record.sequence == end:
                            break
    finally:
        await platform.close()
    return b"".join(found)


def test_sandboxes_histories_and_rows_are_a_projects_own(tenants, client):
    alice, bob = tenants
    with alice.create("busybox", id="only") as only, alice.create("busybox", id="same") as hers:
        for stranger in (bob, client):
            assert "only" not in [each.id for each in stranger.list()]
            for call in (stranger.get, stranger.history):
                with pytest.raises(dsec.NotFound):
                    call("only")
        with bob.create("busybox", id="same") as his:
            hers.run("echo hers >/f", id="step")
            his.run("echo his >/f", id="step")
            assert (hers.read("/f"), his.read("/f")) == (b"hers\n", b"his\n")
        assert (hers.info().state, only.info().state) == ("running", "running")
    for tenant, word, other in (alice, "hers", "his "), (bob, "his ", "hers"):
        assert tenant.sql("select distinct project from sandboxes") == [{"project": tenant.name}]
        for seen in (tenant.sql("select command from commands"), tenant.history("same").steps):
            assert (f"echo {word}" in str(seen), f"echo {other}" in str(seen)) == (True, False)
    assert alice.name not in str(bob.sql("select * from events"))


def test_images_and_layers_are_a_projects_own(tenants, tmp_path):
    alice, bob = tenants
    (tmp_path / "answer").write_text("42")
    image = alice.import_image(tmp_path, "answers", at="/a")
    alice.create("busybox", layers=image.layers).stop()
    assert "answers" not in [each.name for each in bob.list_images()]
    for name in ("answers", *image.layers):
        with pytest.raises(dsec.NotFound):
            bob.create("busybox", layers=[name])
    with pytest.raises(dsec.NotFound):
        bob.remove_image("answers")
    assert bob.collect_layers(unused_for=0) == []
    assert alice.get_project().held.stored_mb == 1


async def test_calls_and_events_on_the_bus_stay_in_their_project(tenants, bobs_bus):
    alice, bob = tenants
    heard = []

    async def hear(message):
        heard.append(message.data)

    async def code(subject, **call):
        reply = await bobs_bus.exchange(subject, wire.encode(call), patience=10)
        return json.loads(reply)["error"]["code"]

    await bobs_bus.subscribe(">", hear)
    with alice.create("busybox") as hers:
        node = hers.info().node
        assert await code("dsec.sandbox.stop", id=hers.id) == "not_found"
        run = {"sandbox": hers.id, "id": "x", "command": "touch /bob"}
        assert await code(f"dsec.node.{node}.run", **run) == "sandbox_ended"
        assert await code("dsec.project.get", project=alice.name) == "not_found"
        stop = wire.encode({"id": hers.id})
        for subject in (
            f"api.{alice.name}.sandbox.stop",
            f"dsec.{alice.name}.sandbox.stop",
            f"dsec.sandbox.{alice.name}.sandbox.stop",
            "dsec.sandbox.*",
            "dsec.sandbox.>",
            "dsec.*.stop",
            "dsec.sandbox..stop",
            "api.*.sandbox.stop",
        ):
            await bobs_bus.nats.publish(subject, stop, reply="_INBOX.x")
        forged = {"Nats-Request-Info": json.dumps({"acc": f"project-{alice.name}"})}
        reply = await bobs_bus.nats.request("dsec.sandbox.stop", stop, 10, headers=forged)
        assert b"not_found" in reply.data
        assert hers.run("test -e /bob").exit_code == 1
        heard.clear()
        secret = alice.create("busybox")
        secret.stop()
    with bob.create("busybox") as his:
        await eventually(lambda: any(his.id.encode() in each for each in heard))
    assert not any(secret.id.encode() in each for each in heard)


async def test_a_project_cannot_write_to_the_log_and_no_password_is_in_it(
    cluster, tenants, bobs_bus
):
    mark = f"forged{wire.new_id()}"
    forged = wire.encode({mark: 1})  # services name an unknown field in their answer
    assert mark.encode() in await bobs_bus.exchange("dsec.sandbox.get", forged, patience=10)
    for log in ("log.events", "log.trajectories"):
        await bobs_bus.publish(log, forged)
        for call in ("dsec.sandbox.get", "dsec.node.local.run", "dsec.query.sql"):
            await bobs_bus.publish(call, forged, reply=log)
        headers = {"Nats-Expected-Stream": EVENTS, "Nats-Subject": log, "Nats-Rollup": "all"}
        await bobs_bus.nats.publish("dsec.sandbox.get", forged, reply=log, headers=headers)
    with pytest.raises(nats.errors.NoRespondersError):
        await bobs_bus.nats.request("gate.roll", b'{"version": null}', 10)
    for call in ("dsec.sandbox.get", "dsec.node.local.run", "dsec.query.sql"):
        await bobs_bus.exchange(call, b"{}", patience=10)  # so the earlier ones were answered

    log = await logged(cluster)
    assert tenants[1].name.encode() in log
    assert mark.encode() not in log
    assert urlsplit(tenants[1].url).password.encode() not in log


def test_a_project_that_uses_up_its_connections_shuts_out_only_itself(cluster, client):
    url = urlsplit(client.create_project(name := f"p{wire.new_id()}"))
    login = b"CONNECT %s\r\nPING\r\n" % wire.encode(
        {"user": url.username, "pass": url.password, "verbose": False}
    )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))

        def logs_in():
            line = stack.enter_context(socket.create_connection((url.hostname, url.port)))
            with line.makefile("rb") as answers:
                answers.readline()
                line.sendall(login)
                return answers.readline() == b"PONG\r\n"

        most = nats_server.MAX_CONNECTIONS
        accepted = sum(logs_in() for _ in range(most + 1))
        assert most - 16 <= accepted <= most  # the server at times counts others too
        with pytest.raises(dsec.Unavailable, match="cannot connect"):
            dsec.Client(url.geturl())
        with dsec.Client(cluster.url) as root:
            root.remove_project(name)


async def test_subscriptions_are_bounded(bobs_bus):
    for n in range(nats_server.MAX_SUBSCRIPTIONS):
        await bobs_bus.nats.subscribe(f"s{n}")
    await eventually(lambda: "maximum subscriptions" in str(bobs_bus.nats.last_error))


def test_revoking_cuts_a_call_in_flight_and_disturbs_no_other(tenants, client):
    alice, bob = tenants
    url = client.issue_credential("ci", project=alice.name)
    with (
        ThreadPoolExecutor() as threads,
        dsec.Client(url) as revoked,
        alice.create("busybox") as hers,
        bob.create("busybox") as his,
    ):
        wait = "touch /began; until test -e /go; do sleep .02; done; echo done"
        cut = threads.submit(revoked.get(hers.id).run, wait)
        spared = threads.submit(his.run, wait)
        until(lambda: all(each.run("test -e /began").exit_code == 0 for each in (hers, his)))
        client.revoke_credential("ci", project=alice.name)
        with pytest.raises(dsec.Unauthorized, match="revoked"):
            cut.result(20)
        with pytest.raises(dsec.Unauthorized, match="revoked"):
            dsec.Client(url)
        his.write("/go", "")
        assert spared.result(20).text == "done\n"
        assert hers.run("true").exit_code == 0


def test_the_command_line_issues_a_credential_for_one_job(cluster, client):
    url = cluster.dsec("project", "credential", "issue", "scoped", "--job", "j").stdout.strip()
    with dsec.Client(url) as scoped, pytest.raises(dsec.Unauthorized, match="for job j only"):
        scoped.list(job="another")
    client.revoke_credential("scoped")


def test_a_client_can_revoke_its_own_credential(tenants):
    with dsec.Client(tenants[0].issue_credential("own")) as leaving:
        with pytest.raises(dsec.NotFound, match="first, own"):
            leaving.revoke_credential("onw")
        leaving.revoke_credential("own")
    assert [each.name for each in tenants[0].get_project().credentials] == ["first"]


def test_removing_a_project_ends_all_below_it_and_its_name_starts_afresh(client):
    with Tenant(client, sandboxes=1) as team, Tenant(team) as member:
        with pytest.raises(dsec.QuotaExceeded, match="sandboxes=2"):
            team.create_project("greedy", sandboxes=2)
        team.create("busybox", id="old").stop()
        member.create("busybox")
        with pytest.raises(dsec.Unavailable, match="quota is in use"):
            team.create("busybox", start_timeout=0.3)
        held = client.get_project().held.sandboxes
        client.remove_project(team.name)
        assert client.get_project().held.sandboxes == held - 1
        for gone in (team, member):
            with pytest.raises(dsec.Unauthorized):
                gone.list()
    with dsec.Client(client.create_project(team.name)) as heir:
        assert heir.sql("select id from sandboxes") == []
        with pytest.raises(dsec.NotFound):
            heir.history("old")
    with pytest.raises(dsec.Unauthorized):
        dsec.Client(team.url)
    client.remove_project(team.name)


async def test_a_client_that_a_reload_refused_by_mistake_logs_in_again(cluster):
    bus = await Bus.connect(cluster.url)
    try:
        await bus.nats._process_err("'authorization violation'")  # as if the server had sent it
        assert await bus.exchange(subjects.public(subjects.PROJECT_GET), b"{}", patience=30)
        assert bus.nats.stats["reconnects"] == 1
    finally:
        await bus.close()


def test_projects_made_at_once_all_work(cluster):
    async def make(root, name):
        async with dsec.AsyncClient(await root.create_project(name), patience=5) as made:
            assert (await made.status()).project == name
        await root.remove_project(name)

    async def together():
        async with dsec.AsyncClient(cluster.url) as root:
            await asyncio.gather(*(make(root, f"p{wire.new_id()}") for _ in range(20)))

    asyncio.run(together())


@pytest.mark.slow
def test_the_command_line_and_credentials_through_down_and_up():
    with Cluster() as cluster:
        first = cluster.dsec("project", "create", "team", "--cpus", 2, "--sandboxes", 3).stdout
        second = cluster.dsec("project", "credential", "issue", "ci", "-p", "team").stdout.strip()
        cluster.dsec("project", "credential", "revoke", "first", "-p", "team")
        quota = cluster.json("project", "quota", "team", "--sandboxes", "none")["quota"]
        assert (quota["cpus"], quota["sandboxes"]) == (2, None)
        with dsec.Client(second) as team:
            id = team.create("busybox").id
        assert "1/2" in cluster.dsec("project", "ls").stdout

        with dsec.Client(old := cluster.url) as root:
            assert cluster.dsec("url", "--rotate").stdout.strip() == cluster.url != old
            with pytest.raises(dsec.Unauthorized):
                root.list()

        cluster.down()
        (cluster.home / "run/roll.json").unlink()  # the log is all that it takes
        cluster.up()
        with dsec.Client(second) as team:
            assert team.history(id).events[-1].kind == "stopped"
        for revoked in (first.strip(), old):
            with pytest.raises(dsec.Unauthorized):
                dsec.Client(revoked)
        cluster.dsec("project", "rm", "team")
        assert [each["path"] for each in cluster.json("project", "ls")] == ["."]
