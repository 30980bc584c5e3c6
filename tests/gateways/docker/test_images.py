"""Images through docker-py: build, commit, tag, list, remove, pull, import and load."""

import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

import pytest
from docker.errors import APIError, BuildError, ImageNotFound
from hypothesis import given
from hypothesis import strategies as st

import dsec
from dsec_gateways.docker.image_names import familiar, joined, stored_name
from tests.images import oci
from tests.layers.archives import entry, symlink, tar_of

DOCKERFILE = b"""
FROM busybox AS first
ARG WORD
COPY note /note
RUN echo $WORD >>/note && ip link show eth0
LABEL from=file
EXPOSE 80
CMD ["cat", "/note"]
FROM first
RUN false
"""


def build(engine, text, *entries, **options):
    context = io.BytesIO(tar_of(entry("Dockerfile", text), *entries))
    return engine.images.build(fileobj=context, custom_context=True, **options)


def test_an_image_is_built_tagged_listed_and_removed(engine, client):
    options = {"buildargs": {"WORD": "built"}, "target": "first", "labels": {"from": "it's"}}
    image, log = build(engine, DOCKERFILE, entry("note", b"copied "), tag="made:1", **options)
    assert {"stream": "Successfully tagged made:1\n"} in list(log)
    config = image.attrs["Config"]
    assert (config["Cmd"], config["ExposedPorts"]) == (["cat", "/note"], {"80/tcp": {}})
    with client.create("made:1") as sandbox:
        assert sandbox.read("/note") == b"copied built\n"
    history = image.history()
    assert [history[0]["Id"], history[-1]["Id"]] == [image.id, engine.images.get("busybox").id]

    image.tag("docker.io/team/made", "2")
    (listed,) = engine.images.list(filters={"label": "from=it's"})
    assert (listed.id, listed.tags) == (image.id, ["made:1", "team/made:2"])
    assert [each["RepoTags"] for each in engine.api.images("*/m*")] == [["team/made:2"]]
    container = engine.containers.create(image.short_id)
    assert container.labels == {"from": "it's"}
    with pytest.raises(APIError, match="referenced in multiple repositories"):
        engine.images.remove(image.id)
    assert engine.api.remove_image("made:1") == [{"Untagged": "made:1"}]
    with pytest.raises(APIError, match=f"container {container.short_id} is using"):
        engine.images.remove("team/made:2")
    container.remove()
    assert engine.api.remove_image("team/made:2")[-1] == {"Deleted": image.id}
    with pytest.raises(ImageNotFound):
        engine.images.get(image.id)


def test_an_image_that_loses_its_tag_stays_until_it_is_pruned(engine):
    old, new = (build(engine, b"FROM busybox\nLABEL prune=%d" % n, tag="moved")[0] for n in (1, 2))
    untagged, again = (build(engine, b"FROM busybox\nLABEL prune=3")[0] for _ in range(2))
    assert (engine.images.get(old.id).tags, untagged.tags, again.id) == ([], [], untagged.id)
    deleted = engine.images.prune({"label": "prune"})["ImagesDeleted"]
    assert {each["Deleted"] for each in deleted} == {old.id, untagged.id}
    assert engine.images.list(filters={"label": "prune"}) == [new]


def test_a_prune_takes_only_the_names_that_came_through_dockers_api(engine, client):
    kept, spare = (
        build(engine, b"FROM busybox\nLABEL all=%d" % n, tag=f"a/{n}")[0] for n in (1, 2)
    )
    client.tag_image("a/1", "team/mine")
    kept.tag("team/mine")
    deleted = engine.images.prune({"label": "all", "dangling": False})["ImagesDeleted"]
    assert deleted == [
        {"Untagged": "a/2:latest"},
        {"Deleted": spare.id},
        {"Untagged": "a/1:latest"},
    ]
    assert [it.tags for it in engine.images.list(filters={"label": "all"})] == [
        ["team/mine:latest"]
    ]


def test_builds_of_one_image_at_once_all_get_their_tags(engine):
    tags = [f"same:{number}" for number in range(8)]
    with ThreadPoolExecutor(len(tags)) as threads:
        list(threads.map(lambda tag: build(engine, b"FROM busybox\nLABEL same=1", tag=tag), tags))
    assert [each.tags for each in engine.images.list(filters={"label": "same"})] == [tags]


def test_a_build_that_cannot_be_done_says_why(engine, tmp_path):
    with pytest.raises(BuildError, match=r"^Dockerfile:2: RUN failed with exit code 3"):
        build(engine, b"FROM busybox\nRUN ! ip link show eth0 && exit 3", network_mode="none")
    for options, cause in [
        ({"platform": "linux/s390x"}, "is not the nodes'"),
        ({"network_mode": "host"}, "networkmode"),
        ({"dockerfile": "../upload.tar"}, "Cannot locate specified Dockerfile"),
    ]:
        with pytest.raises(APIError, match=cause):
            build(engine, b"FROM busybox", **options)
    with pytest.raises(APIError, match="cannot unpack the build context"):
        build(engine, b"FROM busybox", symlink("link", tmp_path), entry("link/escaped", b"!"))
    assert not any(tmp_path.iterdir())


def test_a_commit_has_the_containers_files_and_settings(engine, client):
    container = engine.containers.run(
        "busybox", ["touch", "/made"], detach=True, environment={"A": "1"}, labels={"a": '"$b'}
    )
    container.wait()
    image = container.commit("committed", changes="WORKDIR /w", conf={"Env": ["B=two\nlines"]})
    container.remove()
    config = image.attrs["Config"]
    assert (image.tags, image.labels) == (["committed:latest"], {"a": '"$b'})
    assert (config["Cmd"], config["WorkingDir"]) == (["touch", "/made"], "/w")
    with client.create("committed") as sandbox:
        assert sandbox.run('ls /made; echo "$A $B"').text == "/made\n1 two\nlines\n"


def test_a_root_file_system_is_imported_and_a_saved_image_loaded(engine, tmp_path):
    engine.api.import_image_from_data(tar_of(entry("a", b"a")), "flat", changes=["USER 5"])
    assert engine.images.get("flat").attrs["Config"]["User"] == "5"

    layer = tar_of(entry("b", b"b"))
    rootfs = {"diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"rootfs": rootfs, "config": {"Labels": {"saved": "yes"}}}
    manifest = [{"Config": "c.json", "Layers": ["l.tar"], "RepoTags": ["saved:1", "saved:2"]}]
    files = {"manifest.json": json.dumps(manifest).encode(), "c.json": json.dumps(config).encode()}
    first, second = engine.images.load(
        tar_of(*starmap(entry, files.items()), entry("l.tar", layer))
    )
    assert (first, first.labels) == (second, {"saved": "yes"})
    with pytest.raises(APIError, match="not a file of `docker save`"):
        engine.images.load(layer)


def test_a_pull_uses_the_clients_login(engine, tmp_path):
    users = tmp_path / "users"
    users.write_text("user:$2b$04$hihyi/ObDw8yG6tIVNLdOeVYbuXAlcpBehdelcGBC22H.z9Jimy/6\n")
    layout = oci.Layout(tmp_path / "layout")
    path = layout.index(v=layout.image(tar_of(entry("note", b"pulled"))))
    with oci.registry(tmp_path, auth={"htpasswd": {"realm": "r", "path": str(users)}}) as address:
        name, login = f"{address}/private:1", {"username": "user", "password": "password"}
        flags = "--dest-tls-verify=false", "--dest-creds=user:password"
        oci.skopeo_copy(*flags, f"oci:{path}:v", f"docker://{name}")
        with pytest.raises(ImageNotFound):
            engine.images.pull(name)
        assert engine.images.pull(name, auth_config=login).tags == [name]
        *_, last = engine.api.pull(name, auth_config=login, stream=True, decode=True)
        assert last == {"status": f"Status: Image is up to date for {name}"}


PARTS = [
    "docker.io/",
    "library/",
    "host:5000/",
    "a",
    "b/",
    ":",
    "1",
    "@",
    "sha256:" + "0" * 64,
    "A",
]


@given(st.lists(st.sampled_from(PARTS), max_size=6).map("".join), st.sampled_from([None, "2", "-"]))
def test_a_reference_is_refused_or_keeps_its_meaning_once_stored(repository, tag):
    try:
        reference = joined(repository, tag)
    except dsec.InvalidRequest:
        return
    assert familiar(stored_name(reference)) == reference
    assert tag is None or reference.endswith(f":{tag}")
