"""Images from files, in real sandboxes."""

import json
import subprocess

import pytest

import dsec
from dsec_layers.store import digest_of
from tests.images.oci import ARCHITECTURE, COMPRESSORS, Layout, busybox, config_of, skopeo_copy
from tests.layers.archives import entry, folder, hard_link, symlink, tar_of

BASE = busybox(entry("gone"), entry("d/old"), entry("file", b"f"), folder("home/u", 0o700, uid=42))


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


def note(text):
    return tar_of(entry("note", text.encode()))


def test_settings_apply_as_under_docker(client, layout):
    tool = tar_of(entry("opt/bin/tool", b"#!/bin/sh\necho tool", mode=0o755))
    env = ["PATH=/opt/bin:/bin", "A=image=1", "B=image", "C=image"]
    image = layout.image(BASE, tool, Env=env, User="42:43", WorkingDir="/not/yet", Shell=["sh"])
    assert client.import_image(layout.index(image), "oci-settings").shell == ("sh",)
    script = "echo $(tool) $A $B $C $(id -u):$(id -g) $PWD"
    with client.create("oci-settings") as sandbox:
        expected = "tool image=1 image image 42:43 /not/yet\n"
        assert sandbox.run(script).text == sandbox.shell("s").run(script).text == expected
    created = {"env": {"B": "create", "C": "create"}, "user": "7", "workdir": "/d"}
    with client.create("oci-settings", **created) as sandbox:
        assert sandbox.run(script).text == "tool image=1 create create 7:0 /d\n"
        result = sandbox.run(script, env={"C": "run"}, user="8:9", cwd="/opt")
        assert result.text == "tool image=1 create run 8:9 /opt\n"


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_an_upper_layer_deletes_and_replaces(client, layout, compression):
    upper = tar_of(
        *(entry(".wh.gone"), entry("d/.wh..wh..opq"), entry("d/new"), entry("bin/added")),
        *(hard_link("home/u/link", "file"), entry(compression or "plain")),
    )
    client.import_image(layout.index(layout.image(BASE, upper, compression=compression)), "oci-up")
    with client.create("oci-up") as sandbox:
        script = "test -e /gone || ls /d; ls /usr/bin/added; stat -c %a:%u /home/u; cat /home/u/*"
        assert sandbox.run(script).text == "new\n/usr/bin/added\n700:42\nf"


@pytest.mark.slow
def test_many_layers_some_empty_and_some_repeated(client, layout):
    many = [tar_of(entry(f"many/{n}")) for n in range(105)]
    layers = [BASE, note("a"), tar_of(), b"", tar_of(entry(".wh.note")), *many, note("a")]
    client.import_image(layout.index(layout.image(*layers, compression="")), "oci-many")
    with client.create("oci-many") as sandbox:
        assert (len(sandbox.run("ls /many").text.split()), sandbox.read("/note")) == (105, b"a")


def test_a_shared_layer_is_sent_once(client, layout):
    path = layout.index(
        a=layout.image(BASE, note("one")), b=layout.image(BASE, note("two"), compression="+zstd")
    )
    first, messages = client.import_image(f"{path}:a", "oci-a"), []
    second = client.import_image(f"oci:{path}:b", "oci-b", progress=messages.append)
    assert first.layers[0] == second.layers[0]
    assert first.layers[1] != second.layers[1]
    assert [line for line in messages if "layer 1" in line] == ["layer 1 of 2: already stored"]
    with pytest.raises(dsec.InvalidRequest, match=r"several images \(a, b\)"):
        client.import_image(path, "oci-c")
    with pytest.raises(dsec.NotFound, match="its names are: a, b"):
        client.import_image(f"{path}:c", "oci-c")


def test_the_platform_is_picked_from_an_index(client, layout, monkeypatch):
    def built_for(system, machine):
        platform = {"os": system, "architecture": machine}
        return layout.image(note(machine), Env=[f"FOR={machine}"]) | {"platform": platform}

    ours = ARCHITECTURE
    monkeypatch.setattr("platform.machine", lambda: "x")  # the client is not like the nodes
    images = [built_for("unknown", "unknown"), built_for("linux", "x"), built_for("linux", ours)]
    path = layout.index(layout.blob("index.v1+json", {"manifests": images}))
    assert client.import_image(path, "oci-platform").env == {"FOR": ours}
    monkeypatch.setenv("DSEC_ARCHITECTURE", "y")
    with pytest.raises(dsec.InvalidRequest, match="no image for linux/y"):
        client.import_image(path, "oci-platform")


@pytest.mark.parametrize("form", ["oci-archive", "docker-archive"])
@pytest.mark.parametrize("program", ["cat", "gzip", "zstd", "xz", "bzip2"])
def test_an_archive_gives_the_same_image_as_its_layout(client, layout, tmp_path, form, program):
    path = layout.index(v=layout.image(note("1"), tar_of(entry(".wh.note")), Cmd=["x"]))
    skopeo_copy(f"oci:{path}:v", f"{form}:{tmp_path}/saved:app:1")
    packed = subprocess.check_output([program], input=(tmp_path / "saved").read_bytes())
    (tmp_path / "packed").write_bytes(packed)
    expected = client.import_image(path, "oci-form").image()
    assert client.import_image(tmp_path / "packed", "oci-form").image() == expected


@pytest.mark.parametrize("new_format", [False, True])
def test_docker_save_with_several_images(client, tmp_path, new_format):
    layer, files, saved = note("saved"), [], []
    name = f"blobs/sha256/{digest_of(layer)[7:]}" if new_format else "a/layer.tar"
    for tag in "12":
        config = json.dumps(config_of([layer, layer], {"Env": [f"V={tag}"]})).encode()
        file = ("blobs/sha256/{}" if new_format else "{}.json").format(digest_of(config)[7:])
        files.append(entry(file, config))
        layers = [name, name if new_format else "b/layer.tar"]
        saved.append({"Config": file, "RepoTags": [f"saved:{tag}"], "Layers": layers})
    files += [entry(name, layer), symlink("b/layer.tar", "../a/layer.tar")]
    path = tmp_path / "image.tar"
    path.write_bytes(tar_of(*files, entry("manifest.json", json.dumps(saved).encode())))
    assert client.import_image(path, "saved:2").env == {"V": "2"}
    assert client.import_image(f"{path}:saved:1", "oci-other").env == {"V": "1"}


@pytest.mark.parametrize("is_image", [False, True])
def test_a_source_in_a_pipe(cluster, layout, is_image):
    path = layout.index(layout.image(note("piped"), Cmd=["x"]))
    data = subprocess.check_output(["tar", "-cC", path, "."]) if is_image else note("piped")
    cluster.dsec("image", "import", "/dev/stdin", "oci-pipe", input=data, text=False)
    assert cluster.json("image", "inspect", "oci-pipe")["cmd"] == ["x"] * is_image


def test_a_tree_with_a_manifest_of_its_own_is_no_image(client, tmp_path):
    (tmp_path / "manifest.json").write_text('[{"name": "an extension"}]')
    assert len(client.import_image(tmp_path, "oci-plain").layers) == 1


def test_run_without_a_command_runs_the_images(cluster, layout):
    path = layout.index(layout.image(BASE, Entrypoint=["cat"], Cmd=["/file"]))
    cluster.dsec("image", "import", path, "oci-cmd")
    assert cluster.dsec("run", "oci-cmd").stdout == "f"
    assert "no ENTRYPOINT or CMD" in cluster.dsec("run", "busybox", check=False).stderr


def test_a_layer_cannot_pass_for_another_and_a_failure_names_nothing(client, layout):
    honest = [note("first"), note("honest")]
    path = layout.index(
        liar=layout.image(honest[0], note("planted"), claimed=honest), true=layout.image(*honest)
    )
    with pytest.raises(dsec.InvalidRequest, match="its image says"):
        client.import_image(f"{path}:liar", "oci-liar")
    assert "oci-liar" not in [image.name for image in client.list_images()]
    client.import_image(f"{path}:true", "oci-true")
    with client.create("oci-true") as sandbox:
        assert sandbox.read("/note") == b"honest"


def test_an_interrupted_import_leaves_the_name_as_it_was(client, layout):
    def interrupt(line):
        if line.startswith("layer 2"):
            raise TimeoutError("interrupted")

    before = client.import_image(layout.index(layout.image(note("old"))), "oci-kept")
    path = layout.index(layout.image(note("new"), note("newer")))
    with pytest.raises(dsec.Error, match="interrupted"):
        client.import_image(path, "oci-kept", progress=interrupt)
    assert client.inspect_image("oci-kept") == before
