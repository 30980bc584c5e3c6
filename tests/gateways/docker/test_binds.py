"""Bind mounts, which are copies that the gateway keeps in step."""

import asyncio
import os
import random
import socket
from contextlib import nullcontext

import docker.errors
import pytest

import dsec
from dsec_gateways.docker import bind_source
from dsec_gateways.docker.bind_copy import Copy, Place
from dsec_gateways.docker.bind_plan import Stamp, is_folder, parents, plan
from tests.cluster import until
from tests.gateways.gateway import gateway


@pytest.fixture
def bound(engine, client):
    made = []

    def run(*binds, command="sleep 1000"):
        made.append(engine.containers.run("busybox", command, volumes=list(binds), detach=True))
        return made[-1]

    yield run
    for each in made:
        each.remove(force=True)
        assert not [volume for volume in client.list_volumes() if each.id in volume.name]


def sh(container, script):
    code, output = container.exec_run(["sh", "-ec", script])
    assert code == 0, output
    return output.decode()


def files(folder):
    found = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_text() for each in found}


def test_each_exec_sees_the_hosts_changes_and_the_host_sees_its(bound, tmp_path, client):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/a").write_text("a")
    box = bound(f"{tmp_path}:/logs")
    assert sh(box, "cd /logs; cat old/a; rm -r old; echo f >old; mkdir new; echo b >new/b") == "a"
    assert files(tmp_path) == {"old": "f\n", "new/b": "b\n"}
    for reward in "0101":  # the same size and time
        sh(box, f"printf {reward} >/logs/reward; touch -d '2020-01-01 00:00' /logs/reward")
        assert (tmp_path / "reward").read_text() == reward
    (tmp_path / "reward").unlink()
    (tmp_path / "old").unlink()
    (tmp_path / "old").mkdir()
    (tmp_path / "new/b").write_text("B\n")
    assert sh(box, "cd /logs; ls -p; cat new/b") == "new/\nold/\nB\n"
    sh(box, "cd /logs/old; for n in $(seq 40); do echo $n >$n; done; ln 1 linked")
    assert len(files(tmp_path / "old")) == 41
    steps = len(client.get(box.id).steps())
    sh(box, "true")
    assert len(client.get(box.id).steps()) == steps + 1


def test_an_exit_is_reported_after_the_copy(bound, tmp_path):
    box = bound(f"{tmp_path}/made:/out", command=["sh", "-c", "echo x >>/out/runs"])
    assert (box.wait(), files(tmp_path)) == ({"StatusCode": 0}, {"made/runs": "x\n"})
    (tmp_path / "made/runs").write_text("y\n")
    box.start()
    assert (box.wait(), files(tmp_path)) == ({"StatusCode": 0}, {"made/runs": "y\nx\n"})
    assert [(m["Type"], m["Destination"]) for m in box.attrs["Mounts"]] == [("bind", "/out")]


def test_single_files_read_only_binds_and_a_bind_inside_another(bound, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for path in folder / "a", tmp_path / "ro", tmp_path / "rw":
        path.write_text("1")
    inode = (tmp_path / "rw").stat().st_ino
    box = bound(f"{folder}:/f:ro", f"{tmp_path}/ro:/ro:ro", f"{tmp_path}/rw:/etc/rw")
    assert sh(box, "cat /f/a /ro /etc/rw; printf 22 >/etc/rw") == "111"
    assert ((tmp_path / "rw").read_text(), (tmp_path / "rw").stat().st_ino) == ("22", inode)
    assert box.exec_run("touch /f/b /ro").output.count(b"Read-only") == 2
    for path in folder / "a", tmp_path / "ro", tmp_path / "rw":
        path.write_text("3")
    assert sh(box, "cat /f/a /ro /etc/rw") == "333"

    nested = bound(f"{folder}:/outer", f"{tmp_path}/inner:/outer/in")
    sh(nested, "echo i >/outer/in/i")
    assert (files(folder), files(tmp_path / "inner")) == ({"a": "3"}, {"i": "i\n"})


def test_what_a_container_makes_cannot_harm_the_host(bound, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (shared / "way").symlink_to(outside)
    (shared / "reward").write_text("1")
    box = bound(f"{shared}:/s")
    sh(
        box,
        f"cd /s; ln -sf {outside}/x reward; ln -s ../outside up; ln -s way/x via; mkfifo pipe; "
        "echo >program; chmod 6755 program; ln -s program near",
    )
    assert sorted(os.listdir(shared)) == ["near", "program", "way"]
    assert (shared / "program").stat().st_mode & 0o7777 == 0o755
    sh(box, "cd /s; rm way; mkdir way; echo >way/x")
    assert (os.listdir(outside), (shared / "way").is_symlink()) == ([], False)


def test_the_host_keeps_what_a_container_did_not_remove(bound, tmp_path, client):
    (data := tmp_path / "data").mkdir()
    (data / "file").write_text("mine")
    (data / "python").symlink_to("/usr/bin/python3")
    box = bound(f"{data}:/app/my data", f"{tmp_path}/inner:/app/my data/above/inner")
    sh(box, "chown -hR 0 /app")
    (data / "above").rmdir()
    assert sh(box, "cd /app/my*; echo new >file; ls above") == "inner\n"
    client.get(box.id).run("mv /app /moved; mkdir -p '/app/my data/above/inner'")
    with pytest.raises(docker.errors.APIError, match="has moved its bind"):
        box.put_archive("/tmp", bytes(1024))
    assert sorted(os.listdir(data)) == ["above", "file", "python"]


def test_a_copy_that_breaks_off_costs_the_host_nothing(cluster, client, tmp_path, monkeypatch):
    async def half_written(self, path, *_, **__):
        await self.write(path, "ha")
        raise dsec.Unavailable("broken off")

    def unreadable(*_, **__):
        raise dsec.Unavailable("broken off")

    async def synchronize(copy, place, **faults):
        with monkeypatch.context() as patch:
            for name, fault in faults.items():
                patch.setattr(dsec.AsyncSandbox, name, fault)
            with pytest.raises(dsec.Unavailable) if faults else nullcontext():
                await copy.synchronize(nullcontext(place), lambda: None, fetch=True)

    async def scenario():
        async with (
            dsec.AsyncClient(cluster.url) as own,
            await own.create("busybox", tmpfs={"/s": {}}) as box,
        ):
            (tmp_path / "old").write_text("whole")
            await box.write("/single", "")
            single = Copy(f"{tmp_path}/old", [], {}, read_only=False), Place(box, "/single")
            await synchronize(*single, write_archive=half_written)
            await synchronize(*single)
            assert (files(tmp_path), await box.read("/single")) == ({"old": "whole"}, b"whole")

            folder = Copy(str(tmp_path), [], {}, read_only=False), Place(box, "/s")
            await synchronize(*folder)
            await box.run("mv /s/old /s/new")
            await synchronize(*folder, read_archive=unreadable)
            assert files(tmp_path) == {"old": "whole"}
            await synchronize(*folder)
            assert files(tmp_path) == {"new": "whole"}

    asyncio.run(scenario())


def test_a_later_chmod_undoes_no_write():
    old = Stamp("file", 0o644, 1, 10, 10)
    written, chmodded = Stamp("file", 0o644, 1, 20, 20), Stamp("file", 0o666, 1, 10, 30)
    assert plan({"a": (old, old)}, {"a": written}, {"a": chmodded}).to_sandbox == ["a"]
    assert plan({"a": (old, old)}, {"a": chmodded}, {"a": written}).to_host == ["a"]


def test_a_host_that_only_watches_sees_changes_and_keeps_its_newer_file(bound, tmp_path, client):
    box = bound(f"{tmp_path}:/s")
    client.get(box.id).write("/s/both", "older")
    (tmp_path / "both").write_text("newer")
    client.get(box.id).write("/s/unasked", "x")
    until(lambda: (tmp_path / "unasked").exists())
    assert (tmp_path / "both").read_text() == sh(box, "cat /s/both") == "newer"


@pytest.mark.slow
def test_a_later_gateway_copies_back_only_on_the_same_host(cluster, client, tmp_path):
    def connect(process):
        return docker.DockerClient(process.variables["DOCKER_HOST"], version="1.45").containers

    (shared := tmp_path / "shared").mkdir()
    (shared / "gone").touch()
    with gateway(cluster, "--job=binds", image=None) as first:
        id = connect(first).run("busybox", "sleep 1000", volumes=[f"{shared}:/s"], detach=True).id
    client.get(id).run("rm /s/gone; echo 1 >/s/reward")
    with (
        gateway(cluster, "--job=binds", image=None, env={"XDG_STATE_HOME": str(tmp_path)}) as far,
        pytest.raises(docker.errors.APIError, match="another host"),
    ):
        connect(far).get(id).exec_run("true")
    with gateway(cluster, "--job=binds", image=None) as second:
        connect(second).get(id).remove(force=True)
    assert files(shared) == {"reward": "1\n"}


def test_what_no_copy_can_stand_in_for_is_refused(engine, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
    missing = docker.types.Mount("/t", f"{tmp_path}/missing", type="bind")
    for options, why in [
        ({"volumes": [f"{tmp_path}/s:/t"]}, "only folders and regular files"),
        ({"volumes": ["/dev/null:/t"]}, "nothing of the host's system"),
        ({"volumes": [f"{tmp_path}:/t:rshared"]}, "rshared"),
        ({"volumes": [f"{tmp_path}:/t", f"{tmp_path}:/t/"]}, "Duplicate mount point"),
        ({"mounts": [missing]}, "does not exist"),
    ]:
        with pytest.raises(docker.errors.APIError, match=f"400 .*{why}"):
            engine.containers.create("busybox", "true", **options)
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(bind_source.MAX_BYTES + 1)
    with pytest.raises(docker.errors.APIError, match="more than dsec copies"):
        engine.containers.create("busybox", "true", volumes=[f"{tmp_path}:/t"])


def edited(rng, tree, clock):
    tree = dict(tree)
    for _ in range(rng.randrange(4)):
        folder = rng.choice([path for path in tree if is_folder(tree[path])])
        path, time = f"{folder}/{rng.choice('ab')}".lstrip("/"), next(clock)
        tree = {p: stamp for p, stamp in tree.items() if path not in (p, *parents(p))}
        made = [Stamp("directory", 0o755)] * 2 + [Stamp("file", 0o644, 1, time, time), None]
        tree |= {path: stamp} if (stamp := rng.choice(made)) else {}
    return tree


def test_any_changes_on_both_sides_end_in_one_whole_tree_that_has_the_hosts_latest():
    rng = random.Random(1)
    for _ in range(3000):
        clock, start = iter(range(1, 100)), {"": Stamp("directory", 0o755)}
        start = edited(rng, edited(rng, start, clock), clock)
        sandbox, host = edited(rng, start, clock), edited(rng, start, clock)
        to_sandbox, to_host, _ = plan({p: (each, each) for p, each in start.items()}, host, sandbox)
        ours = host | {path: sandbox.get(path) for path in to_host}
        theirs = sandbox | {path: host.get(path) for path in to_sandbox}
        ours, theirs = ({p: stamp for p, stamp in t.items() if stamp} for t in (ours, theirs))
        assert ours == theirs
        assert all(is_folder(ours.get(folder)) for path in ours for folder in parents(path))
        written = {p: s for p, s in host.items() if s != start.get(p) and not is_folder(s)}
        assert written.items() <= ours.items()
