"""Members of a composition mask all of its secrets, and each value goes back to its place."""

import pytest

import dsec
from dsec._transport import sent_keys
from dsec_events.masking.shared import new_place
from dsec_replay import replay
from tests.cluster import Cluster
from tests.savepoints.test_keeping import deltas, unpacked
from tests.system.test_composition_forks import VOLUMES, service, text

# Of one length and under one name, so that nothing but their services tells them apart.
ONE, TWO, KEY = "correct-horse-battery", "another-mule-charging", "sk-0123456789abcdefghijklmn"
SERVICES = {
    "agent": service(),
    "one": service(secrets={"DSEC_SECRET_1": ONE}),
    "two": service(secrets={"DSEC_SECRET_1": TWO}),
}
GIVEN = {"one.DSEC_SECRET_1": ONE, "two.DSEC_SECRET_1": TWO, "KEY": KEY}
COPY = "mkdir /w; cp /data/* /w; COPY=$(cat /w/two); ln -s $(cat /w/one) /w/link; cat /w/key"
SHOW = "(cat /w/one /w/two /w/key /data/two; readlink /w/link; echo $COPY) | rev"
SHOWN = "".join(f"{each[::-1]}\n" for each in (ONE, TWO, KEY, TWO, ONE, TWO))


def spread(app):
    """Have the agent copy all secrets, and return the step after which it has them."""
    app["two"].run("echo $DSEC_SECRET_1 >/data/two; echo $KEY >/data/key", env={"KEY": KEY})
    app["one"].run("echo $DSEC_SECRET_1 >/data/one; cp /data/two /of-two")
    copied = app["agent"].shell().run(COPY)
    assert copied.text == f"{KEY}\n"
    app["agent"].shell().run("rm -r /w /data/*; unset COPY")
    return copied.step


def assert_is_exact(app):
    assert app["agent"].shell().run(SHOW).text == SHOWN
    assert text(app["one"], "cat /of-two; echo $DSEC_SECRET_1") == f"{TWO}\n{ONE}"


def assert_has_no_secret(cluster, client, app):
    members = [app[name] for name in SERVICES]
    stored = [unpacked(delta) for each in members for delta in deltas(cluster, client, each)]
    everything = repr([stored, [each.steps() for each in members], app.diff()])
    assert "*" * len(KEY) in everything
    assert [each for each in (ONE, TWO, KEY) if each in everything] == []


def test_none_is_recorded_and_rewinds_and_forks_put_each_back(cluster, client):
    with client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as app:
        step = spread(app)
        app.rewind(step, service="agent")
        assert_is_exact(app)
        with app.fork(1, at=step, service="agent")[0] as fork:
            assert_is_exact(fork)
        assert_has_no_secret(cluster, client, app)
    assert TWO not in repr(fork["one"].steps())
    with pytest.raises(dsec.InvalidRequest, match=r"two\.DSEC_SECRET_1"):
        app.fork(1, at=step, service="agent", secrets={"DSEC_SECRET_1": ONE, "KEY": KEY})
    with app.fork(1, at=step, service="agent", secrets=GIVEN)[0] as fork:
        assert_is_exact(fork)
        assert "SECRET" not in text(fork["agent"], "env")


def test_a_member_gets_no_secret_by_writing_its_placeholder(client):
    guesses = "'[secret one.DSEC_SECRET_1]' '[secret DSEC_SECRET_1]' '[secret layer:DSEC_SECRET_1]'"
    services = {"one": SERVICES["one"], "thief": service()}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        app["one"].run("touch /data/$DSEC_SECRET_1.own")
        shell = app["thief"].shell()
        step = shell.run(f'rm /data/*; cd /data; touch {guesses}; GUESS="{guesses}"').step
        before = shell.run("ls; echo $GUESS; rm *").text
        app.rewind(step, service="thief")
        assert shell.run("ls; echo $GUESS").text == before


def test_a_member_gets_no_secret_from_beside_its_part_of_a_volume(client):
    guess = "[secret layer:one.DSEC_SECRET_1]"
    services = {"one": SERVICES["one"], "thief": service(volumes={"/data": "data/part"})}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        step = app["one"].run("echo $DSEC_SECRET_1 >/data/held").step
        with app.fork(1, at=step, service="one")[0] as fork:
            shell = fork["thief"].shell()
            step = shell.run(f"ln -s '{guess}' /link; GUESS='{guess}'").step
            shell.run("rm /link")
            fork.rewind(step, service="thief")
            assert shell.run("readlink /link; echo $GUESS").text == f"{guess}\n" * 2


def test_a_placeholder_that_the_workload_wrote_stays_as_it_is(client):
    guess = "[secret KEY] [secret ]"
    show, shown = "ls /w; echo $GUESS", f"{guess} after\n{guess} before\n{guess}\n"
    with client.create("busybox", savepoints=True) as box:
        box.shell().run(f"mkdir /w; touch '/w/{guess} before'; GUESS='{guess}'")
        assert box.diff()  # so it is saved before there is a secret
        box.run("true", env={"KEY": KEY})  # which only this command is to have
        step = box.run(f"touch '/w/{guess} after'").step
        assert [each.path for each in box.diff(step)] == [f"/w/{guess} after"]
        box.run("rm -r /w")
        box.rewind(step)
        assert box.shell().run(show).text == shown
    with box.fork(1, at=step)[0] as fork:
        assert fork.shell().run(show).text == shown


@pytest.mark.parametrize("env", [{}, {"KEY": KEY}])
def test_a_replay_fills_in_no_placeholder_that_a_command_had(client, env):
    with client.create("busybox") as box:
        box.run("echo '[secret KEY] [secret ]' | rev")
        box.run("echo '[secret ]' | rev", env=env)
        box.run(f"echo '[secret KEY] [secret ] {KEY}' | wc -c")
    assert replay(client, box.id, secrets=env).differences == []


def test_a_main_process_and_annotations_keep_an_empty_placeholder(client):
    text, command = "[secret ]", "echo '[secret ]' >/said; exec sleep 600"
    options = {"secrets": {"KEY": KEY}, "annotations": {"text": text}}
    with client.create("busybox", command=command, **options) as box:
        assert box.run("until [ -s /said ]; do sleep 0.01; done; cat /said").text == f"{text}\n"
        assert box.annotations() == {"text": text}


@pytest.mark.slow
def test_output_is_masked_without_savepoints_and_after_the_owner_has_stopped(client):
    with client.create_composition(SERVICES, volumes=VOLUMES) as app:
        app["one"].run("echo $DSEC_SECRET_1 >/data/one")
        app["one"].stop()
        app["agent"].write("/given", TWO)
        assert text(app["agent"], f"cat /data/one /given; echo {ONE} | rev").startswith(ONE)
    recorded = repr(app["agent"].steps())
    assert (ONE in recorded, TWO in recorded) == (False, False)
    assert replay(client, app.id, secrets=GIVEN).differences == []


def test_a_rewind_masks_a_key_that_came_after_its_target(client):
    with client.create("busybox", savepoints=True) as box:
        box.run(f"echo {KEY} >/key")
        box.run("rm /key", env={"KEY": KEY})
        box.rewind(1)
        assert [each.diff.splitlines()[-1] for each in box.diff(3)] == ["+" + "*" * len(KEY)]
        assert box.run("cat /key").text == f"{KEY}\n"


def test_a_grade_needs_a_commands_key_whether_or_not_a_file_changed(client):
    with client.create("busybox", savepoints=True) as box:
        box.run("true")
        box.run("true", env={"KEY": KEY})
    with client.create_composition({"agent": service()}, volumes=VOLUMES, savepoints=True) as app:
        for command in "true", "echo $KEY >/data/key":
            app["agent"].run(command, env={"KEY": KEY})
    for graded, step in (box, 2), (app["agent"], 1), (app["agent"], 2):
        with pytest.raises(dsec.InvalidRequest, match="KEY again"):
            graded.grade("true", at=step)


@pytest.mark.slow
def test_a_grade_needs_no_secret_that_a_layer_holds(client):
    for name, value in ("one", ONE), ("two", TWO):
        with client.create("busybox", secrets={"SAME": value}) as author:
            author.run("echo $SAME >/held")
            author.snapshot(f"holds-{name}", allow_secrets=True)
    services = {name: service(image=f"holds-{name}") for name in ("one", "two")}
    services["agent"] = service()
    right = f"test $(cat /w/one /w/two /data/two | xargs printf %s | rev) = {(ONE + 2 * TWO)[::-1]}"
    options = {"service": "agent", "at": 1, "report": False, "paths": ["/w", "/data"]}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        for name in "one", "two":
            app[name].run(f"cp /held /data/{name}")
        app["agent"].run("cp -r /data /w")
    assert app.grade(right, **options).reward == 1
    with app.fork(1, at=1, service="one")[0] as fork:  # whose volume's layer holds ONE
        fork["two"].run("cp /held /data/two")
        fork["agent"].run("cp -r /data /w")
    assert fork.grade(right, **options).reward == 1


@pytest.mark.slow
def test_another_members_password_that_is_a_common_word_changes_no_result(client):
    secrets = {"PASSWORD": "postgres"}
    services = {"agent": service(workdir="/w"), "db": service(secrets=secrets)}
    services["web"] = services["db"]
    right = "grep -x 'use postgres' /w/postgres/db && test -L /data/postgres"
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        shell = app["agent"].shell()
        shell.run("mkdir postgres; cd postgres; ln -s /w/postgres /data/postgres")
        app["agent"].write("/w/postgres/db", "use postgres\n")
        assert shell.run("pwd; cat db; rm db").text == "/w/postgres\nuse postgres\n"
        app.rewind(2, service="agent")
        assert app.grade(right, service="agent", report=False).reward == 1
    assert app.grade(right, service="agent", at=2, report=False, secrets=secrets).reward == 1
    with app.fork(1, at=2, service="agent", secrets=secrets)[0] as fork:
        assert fork["agent"].shell().run("pwd; cat db").text == "/w/postgres\nuse postgres\n"
        fork["agent"].run("cp -r postgres /data/copy; touch postgres/postgres")
    for each in app, fork:
        assert replay(client, each.id, secrets=secrets).differences == []


def test_secrets_with_one_name_get_origins_that_do_not_overlap():
    places = []
    for value in b"first", b"the second", b"third":
        places.append(new_place("db.KEY", value, places))
    assert [origin - places[0][2] for _, _, origin in places] == [0, 5, 15]


@pytest.mark.slow
def test_a_grade_has_them_before_and_after_the_end(client):
    right = f"test $(rev /w/one)$(rev /w/two) = {ONE[::-1]}{TWO[::-1]}"
    with client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as app:
        options = {"service": "agent", "at": spread(app), "report": False, "paths": ["/w"]}
        assert app.grade(right, **options).reward == 1
    assert app.grade(f"{right} && ! env | grep SECRET", secrets=GIVEN, **options).reward == 1
    own = f"test $(echo $DSEC_SECRET_1 | rev) = {ONE[::-1]}"
    assert app.grade(own, service="one", at=1, report=False, secrets=GIVEN).reward == 1


@pytest.mark.slow
def test_they_outlast_a_restart_of_the_agent():
    with (
        Cluster() as cluster,
        dsec.Client(cluster.url) as client,
        client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as app,
    ):
        step = spread(app)
        app.diff()
        cluster.kill("node")
        app["one"].run("touch /data/after", env={"A_API_KEY": KEY[::-1].upper()})
        app.rewind(step, service="agent")
        assert_is_exact(app)
        with app.fork(1, at=step, service="agent")[0] as fork:
            assert_is_exact(fork)
        assert_has_no_secret(cluster, client, app)


def test_a_handle_has_room_for_a_new_key_after_many_processes_with_one(client, monkeypatch):
    monkeypatch.setattr(sent_keys, "MAX_SOURCES", 2)
    with client.create("busybox", recover=True) as box:
        for key in KEY, KEY, KEY, KEY + "2":
            box.start("true", env={"KEY": key}).wait()
        assert {*box._inner._node._keys.by_source.values()} == {KEY, KEY + "2"}
