"""Pulls from a real registry on loopback, which also stands in for docker.io."""

import json
import subprocess

import pytest
from tenacity import wait_none

from dsec import Healthcheck, NotFound, Unavailable
from dsec.images.oci import registry
from tests.images import oci
from tests.images.flaky_registry import flaky_registry
from tests.layers.archives import entry, tar_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def address(folder):
    layout = oci.Layout(folder / "layout")
    path = layout.index(v=layout.image(oci.busybox(), tar_of(entry("note", b"pulled"))))
    with oci.registry(folder) as address:
        for name, form in [
            ("library/python:3.12-slim", "v2s2"),
            ("library/python:3.11-slim", "oci"),
        ]:
            target = f"docker://{address}/{name}"
            oci.skopeo_copy("--dest-tls-verify=false", f"--format={form}", f"oci:{path}:v", target)
        yield address


@pytest.fixture
def dsec(cluster, folder, address):
    settings = folder / "registries.conf"
    settings.write_text(f'[[registry]]\nprefix="docker.io"\nlocation="{address}"\ninsecure=true\n')
    # Were the settings ever ignored, the proxy would still keep skopeo on this machine.
    env = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://{address}")
    env |= {"NO_PROXY": "localhost", "CONTAINERS_REGISTRIES_CONF": str(settings)}
    return lambda *words, **more: cluster.dsec(*words, check=False, env=env | more)


def test_run_pulls_a_missing_image_once(dsec):
    first, again = (dsec("run", "python:3.12-slim", "--", "cat", "/note") for _ in range(2))
    assert (first.stdout, again.stdout) == ("pulled", "pulled"), first.stderr
    assert ("pulling python:3.12-slim" in first.stderr, again.stderr) == (True, "")
    assert dsec("run", "python:3.11-slim", "--", "cat", "/note").stdout == "pulled"
    assert "Did you mean python:3.12-slim?" in dsec("create", "pyhton:3.12-slim").stderr


def test_a_plain_http_registry_on_loopback_needs_no_settings(dsec, address):
    name = f"{address}/library/python:3.12-slim"
    done = dsec("image", "import", f"docker://{name}", CONTAINERS_REGISTRIES_CONF="/dev/null")
    assert done.stdout == f"{name}\n", done.stderr


def test_a_typo_or_a_bare_word_goes_to_no_registry(dsec, folder, tmp_path):
    assert dsec("image", "import", tmp_path, "workspace:3", "--at", "/w").returncode == 0
    assert "Did you mean workspace:3?" in dsec("create", "workspace:4").stderr
    assert "`dsec image import ubuntu`" in dsec("create", "ubuntu").stderr
    assert "no image absent:1, or wants a login" in dsec("create", "absent:1").stderr
    log = (folder / "log").read_text()
    assert ("absent" in log, "workspace" in log, "ubuntu" in log) == (True, False, False)


def test_skopeos_login_is_used(dsec, folder, tmp_path):
    users = tmp_path / "users"
    users.write_text("user:$2b$04$hihyi/ObDw8yG6tIVNLdOeVYbuXAlcpBehdelcGBC22H.z9Jimy/6\n")
    with oci.registry(tmp_path, auth={"htpasswd": {"realm": "r", "path": str(users)}}) as address:
        name, logins = f"{address}/private:1", str(tmp_path / "logins.json")
        source = f"oci:{folder}/layout:v"
        oci.skopeo_copy(
            "--dest-tls-verify=false", "--dest-creds=user:password", source, f"docker://{name}"
        )
        assert "skopeo login" in dsec("image", "import", name, REGISTRY_AUTH_FILE=logins).stderr
        login = ["login", "--tls-verify=false", f"--authfile={logins}", "-uuser", "-ppassword"]
        subprocess.run(["skopeo", *login, address], check=True)
        assert dsec("image", "import", name, REGISTRY_AUTH_FILE=logins).stdout == f"{name}\n"


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(registry, "wait_exponential_jitter", wait_none)


@pytest.mark.parametrize(
    ("part", "statuses"),
    [
        ("/v2/", [503, 502]),
        ("/manifests/", [503, 500, 429]),
        ("/blobs/", [503, 504]),
        ("/blobs/", [None, 0, None]),
    ],
)
def test_a_pull_survives_a_registrys_transient_failures(
    client, address, no_backoff, part, statuses
):
    with flaky_registry(address, {part: (due := list(statuses))}) as proxy:
        image = client.import_image(f"docker://{proxy}/library/python:3.12-slim", "retried:1")
    assert due == []
    with client.create(image.name) as box:
        assert box.read("/note") == b"pulled"


def test_a_pull_gives_up_and_a_missing_image_is_asked_for_once(client, address, no_backoff):
    failures = {"/python/manifests/": [503] * 100, "/absent/manifests/": [404] * 100}
    with flaky_registry(address, failures) as proxy:
        with pytest.raises(Unavailable, match="overloaded"):
            client.import_image(f"docker://{proxy}/library/python:3.12-slim", "never:1")
        with pytest.raises(NotFound):
            client.import_image(f"docker://{proxy}/absent:1", "never:1")
    assert [100 - len(due) for due in failures.values()] == [registry.MAX_PULL_ATTEMPTS, 1]


def test_a_failure_says_what_to_do(dsec, tmp_path):
    assert "docker save" in dsec("image", "import", f"{oci.free_address()}/app:1").stderr
    assert "needs skopeo" in dsec("image", "import", "app:1", PATH=str(tmp_path)).stderr
    assert "no such folder or file" in dsec("image", "import", "image.tar", "x").stderr


@pytest.mark.parametrize("form", ["v2s2", "oci"])
@pytest.mark.slow
def test_three_images_on_one_base_download_it_once(client, address, tmp_path, form):
    layout, base = oci.Layout(tmp_path), tar_of(entry("base", form.encode()))
    tops = {name: tar_of(entry("top", f"{form} {name}".encode())) for name in "abc"}
    settings = {
        "Shell": ["/bin/bash", "-c"],
        "Volumes": {"/data/": {}},
        "Healthcheck": {"Test": ["CMD", "true"], "Interval": 1_500_000_000},
        "StopSignal": "SIGINT",
        "OnBuild": ["RUN true"],
    }
    path = layout.index(
        **{
            name: layout.image(oci.busybox(), base, tops[name], Env=[f"TOP={name}"], **settings)
            for name in tops
        }
    )
    for name in tops:
        source, target = f"oci:{path}:{name}", f"docker://{address}/shared:{name}"
        oci.skopeo_copy("--dest-tls-verify=false", f"--format={form}", source, target)
    listed = subprocess.check_output(["skopeo", "inspect", "--tls-verify=false", target])
    blob = json.loads(listed)["Layers"][1]
    with flaky_registry(address, {blob: (answers := [0] * 10)}) as proxy:
        for name in tops:
            client.import_image(f"docker://{proxy}/shared:{name}", f"shared:{name}")
        assert 10 - len(answers) == 1
        client.import_image(f"docker://{proxy}/shared:a", "shared:a", no_cache=True)
        assert 10 - len(answers) == 2
    partial = client.inspect_image("shared:c")
    assert (partial.env, partial.shell) == ({"TOP": "c"}, ("/bin/bash", "-c"))
    for image in (partial, client.inspect_image("shared:a")):
        assert (image.volumes, image.stop_signal) == (("/data",), "SIGINT")
        assert image.healthcheck == Healthcheck(test=("CMD", "true"), interval=1.5)
        assert image.onbuild == ("RUN true",)
    with client.create("shared:c") as box:
        assert box.run("cat /base /top").text == f"{form}{form} c"
