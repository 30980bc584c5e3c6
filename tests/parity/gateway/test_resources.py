"""The same requests about images, networks and volumes get the same answers from both."""

import io

import pytest

from tests.layers.archives import entry, tar_of
from tests.parity.gateway.test_lifecycle import IMAGE, compare, sides  # noqa: F401  # a fixture

pytestmark = pytest.mark.parity

DOCKERFILE = f"""
FROM {IMAGE}
ARG WORD=default
ENV WORD=$WORD
LABEL a="b c" d=$WORD
EXPOSE 80 53/udp
VOLUME /data
HEALTHCHECK --interval=2s CMD true
WORKDIR /work
USER 5
CMD echo
"""
SETTINGS = "User", "Cmd", "Entrypoint", "WorkingDir", "Volumes", "Labels", "ExposedPorts"


def build(side, text, **options):
    context = io.BytesIO(tar_of(entry("Dockerfile", text.encode())))
    return [
        *side.api.build(
            fileobj=context, custom_context=True, decode=True, rm=True, forcerm=True, **options
        )
    ]


def settings(side, name):
    config = side.api.inspect_image(name)["Config"]
    own = [each for each in config["Env"] or () if not each.startswith("PATH=")]
    return [config.get(key) or None for key in (*SETTINGS, "Healthcheck")], own


def images(side):
    lines = build(side, DOCKERFILE, tag="made:1", buildargs={"WORD": "given"}, labels={"e": "f"})
    yield [sorted(each) for each in lines[-3:]], lines[-1]
    yield settings(side, "made:1")
    failure = build(side, f"FROM {IMAGE}\nRUN exit 3")[-1]
    yield sorted(failure), failure["errorDetail"]["code"]
    for query in ({"repo": "team/made"}, {"repo": "UPPER"}, {"repo": "made", "tag": "2"}):
        yield side.send("POST", "/images/made:1/tag", **query)[0]
    yield side.told("POST", "/images/absent/tag", repo="a")
    yield side.told("GET", "/images/absent:1/json"), side.told("DELETE", "/images/absent")
    for filters in ({"reference": "made"}, {"reference": "*/*"}, {"label": "e=f"}, {"label": "x"}):
        yield [sorted(each["RepoTags"]) for each in side.api.images(filters=filters)]
    yield side.send("DELETE", f"/images/{side.api.inspect_image('made:1')['Id']}")[0]
    yield side.told("DELETE", "/images/team/made"), side.told("DELETE", "/images/made:2")

    side.create("box", "true", Image="made:1", Labels={"own": "1"})
    box = side.api.inspect_container("box")
    yield box["Config"]["Labels"], box["Config"]["ExposedPorts"]
    yield [(each["Type"], each["Destination"], each["RW"]) for each in box["Mounts"]]
    yield side.send("DELETE", "/images/made:1")[0]
    side.api.commit("box", "committed", changes=["ENV B=c", "USER 6"])
    yield settings(side, "committed")
    yield side.send("POST", "/commit", container="box", changes="RUN true")[0]
    side.api.remove_container("box", v=True)


def networks(side):
    body = {"Name": "net", "Labels": {"a": "b"}, "IPAM": {"Config": [{"Subnet": "10.5.0.0/24"}]}}
    yield [side.told("POST", "/networks/create", body) for _ in range(2)]
    yield side.send("POST", "/networks/create", {"Name": "bridge"})[0]
    yield side.told("GET", "/networks/absent"), side.told("DELETE", "/networks/none")
    endpoint = {"Aliases": ["db"], "IPAMConfig": {"IPv4Address": "10.5.0.9"}}
    side.serve(
        "box", {"NetworkMode": "net"}, NetworkingConfig={"EndpointsConfig": {"net": endpoint}}
    )
    own = side.api.inspect_container("box")["NetworkSettings"]["Networks"]["net"]
    yield [own[key] for key in ("IPAMConfig", "IPAddress", "IPPrefixLen", "MacAddress")]
    network = side.api.inspect_network("net")
    yield sorted(network), [network[key] for key in ("Driver", "Internal", "Labels", "Scope")]
    yield [(each["Name"], each["IPv4Address"]) for each in network["Containers"].values()]
    for filters in ({"label": "a"}, {"name": "^n"}, {"type": "builtin"}, {"driver": "null"}):
        yield sorted(each["Name"] for each in side.api.networks(filters=filters))
    yield side.told("DELETE", "/networks/net")
    for change in ("connect", "disconnect", "disconnect", "connect"):
        yield side.told("POST", f"/networks/net/{change}", {"Container": "box"})
    yield side.send("POST", "/networks/none/connect", {"Container": "box"})[0] >= 400
    yield side.told("POST", "/networks/prune")
    side.api.remove_container("box", force=True)
    yield side.told("POST", "/networks/prune")


def volumes(side):
    for labels in ({"a": "b"}, {"other": ""}):
        status, made = side.send("POST", "/volumes/create", {"Name": "data", "Labels": labels})
        yield status, made | {"CreatedAt": None, "Mountpoint": None}
    yield side.told("GET", "/volumes/absent"), side.told("DELETE", "/volumes/absent")
    yield side.told("DELETE", "/volumes/absent", force="1")
    side.create("box", "true", {"Binds": ["data:/a:ro", "implied:/b/"]}, Volumes={"/c": {}})
    mounts = side.api.inspect_container("box")["Mounts"]
    yield sorted((each["Destination"], len(each["Name"]), each["RW"]) for each in mounts)
    yield side.send("DELETE", "/volumes/data")[0]
    for binds in (["aa:/x", "bb:/x"], ["aa:x"], ["aa:/x:nope"], ["aa:/"]):
        body = {"Image": IMAGE, "Cmd": ["true"], "HostConfig": {"Binds": binds}}
        yield side.send("POST", "/containers/create", body)[0] >= 400
    for filters in ({"label": "a=b"}, {"name": "mpl"}, {"dangling": False}):
        yield len(side.api.volumes(filters)["Volumes"])
    side.api.remove_container("box")
    yield len(side.api.prune_volumes()["VolumesDeleted"])
    yield side.api.prune_volumes({"all": True, "label": "a"})["VolumesDeleted"]


@pytest.mark.parametrize("scenario", [images, networks, volumes])
def test_the_answers_are_the_same(sides, scenario):  # noqa: F811
    compare(sides, scenario)
