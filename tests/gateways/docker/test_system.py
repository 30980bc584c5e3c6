import stat
from pathlib import Path


def test_only_the_gateways_user_may_use_its_socket(engine, docker_host):
    assert engine.ping()
    assert stat.S_IMODE(Path(docker_host.removeprefix("unix://")).stat().st_mode) == 0o600
