"""Volumes through docker-py."""

import pytest
from docker.errors import APIError, NotFound
from docker.types import Mount
from hypothesis import given
from hypothesis import strategies as st

import dsec
from dsec_gateways.docker.config import Config, HostConfig
from dsec_gateways.docker.volume_mounts import wanted
from dsec_gateways.docker.volumes import default_size_mb


def exit_code(engine, script, **options):
    container = engine.containers.run("busybox", ["sh", "-c", script], detach=True, **options)
    code = container.wait()["StatusCode"]
    container.remove()
    return code


def test_a_named_volume_is_made_at_its_first_use_and_outlives_containers(engine, client):
    assert exit_code(engine, "echo kept >/data/file", volumes=["first-use:/data"]) == 0
    mount = Mount("/other", "first-use", read_only=True)
    assert exit_code(engine, "grep kept /other/file && ! touch /other/b", mounts=[mount]) == 0

    volume = engine.volumes.create("sized", driver_opts={"size": "16m"}, labels={"of": "test"})
    assert (client.get_volume("sized").size_mb, engine.volumes.create("sized")) == (16, volume)
    assert engine.volumes.list(filters={"label": "of=test"}) == [volume]
    user = engine.containers.create("busybox", "true", volumes=["sized:/v"])
    with pytest.raises(APIError, match=r"409.*volume is in use"):
        volume.remove()
    user.remove(v=True)
    client.create_volume("dsecs-own", size_mb=8, labels={"of": "dsec"})
    assert engine.volumes.prune({"label": "of"})["VolumesDeleted"] == []
    assert engine.volumes.prune({"label": "of", "all": True})["VolumesDeleted"] == ["sized"]
    engine.volumes.get("dsecs-own").remove()
    engine.volumes.get("first-use").remove()
    with pytest.raises(NotFound, match="no such volume"):
        engine.volumes.get("first-use")
    with pytest.raises(APIError, match=r"400.*device"):
        engine.volumes.create("bound", driver_opts={"device": "/", "o": "bind"})


def test_an_anonymous_volume_is_shared_by_its_container_and_goes_with_it(engine):
    owner = engine.containers.run("busybox", "touch /own/file", volumes=["/own"], detach=True)
    owner.wait()
    assert exit_code(engine, "ls /own/file && ! rm /own/file", volumes_from=[f"{owner.id}:ro"]) == 0
    before = engine.volumes.list()
    with pytest.raises(APIError, match="belongs to the kernel"):
        engine.containers.create("busybox", "true", volumes=["/proc/a"])
    owner.remove(v=True)
    gone = {each.name for each in before} ^ {each.name for each in engine.volumes.list()}
    assert gone == {owner.attrs["Mounts"][0]["Name"]}


def test_a_hundred_volumes_of_the_default_size_leave_room_in_a_quota():
    held, quota = 0, dsec.Quota(stored_mb=50_000)
    for _ in range(100):
        status = dsec.Status(
            log=None,
            nodes=[],
            project="p",
            quota=quota,
            held=dsec.Quota(stored_mb=held),
            cpu_seconds=0,
        )
        held += default_size_mb(status)
    assert held < 0.8 * quota.stored_mb


@given(
    st.lists(
        st.lists(
            st.sampled_from(["v", "/a", "/a/", "/b", "ro", "ro,nocopy", ""]), min_size=1, max_size=4
        ),
        max_size=3,
    )
)
def test_binds_are_refused_or_mount_what_they_say(binds):
    config = Config(host_config=HostConfig(binds=[*map(":".join, binds)]), volumes={"/a": {}})
    try:
        mounts = {each.target: each for each in wanted(config, [])}
    except dsec.InvalidRequest:
        return
    for source, target, *modes in (each for each in binds if len(each) > 1):
        mount = mounts.get(target.rstrip("/"))
        if source.startswith("/"):
            assert mount is None
        else:
            assert (mount.name, mount.read_only) == (source, any("ro" in each for each in modes))
    assert "/a" in mounts or any(each[0].startswith("/") for each in binds)
