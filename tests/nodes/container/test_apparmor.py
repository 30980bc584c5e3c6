"""Plain files stand for AppArmor's, so this checks what the node asks for and no more."""

import os
from contextlib import asynccontextmanager, closing

import pytest

from dsec_nodes.container import ContainerBackend
from dsec_nodes.isolation import apparmor
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.isolation.plan import Plan


@pytest.fixture
def namespaces(tmp_path, monkeypatch):
    real = apparmor.linux.mount_detached

    def mount(kind, *more, **options):
        return os.open(tmp_path, 0) if kind == "securityfs" else real(kind, *more, **options)

    monkeypatch.setattr(apparmor, "LABEL", tmp_path / "current")
    monkeypatch.setattr(apparmor.linux, "mount_detached", mount)
    return tmp_path / "apparmor/policy/namespaces"


@pytest.mark.parametrize(
    ("label", "has_policy", "count"),
    [("unconfined\n", True, 1), ("unconfined\n", False, 0), ("operators (enforce)\n", True, 0)],
)
def test_the_launcher_enters_an_empty_namespace(tmp_path, namespaces, label, has_policy, count):
    if has_policy:
        namespaces.mkdir(parents=True)
    apparmor.LABEL.write_text(label)
    apparmor.leave_host_profiles(plan := Plan(), tmp_path)
    apparmor.LABEL.write_text("")
    plan.call("getpid")
    requests = [f"changeprofile :{each.name}:" for each in namespaces.glob("*")]
    assert len(requests) == count
    with closing(Launcher(plan)):
        assert apparmor.LABEL.read_text() == "".join(requests)


async def test_the_namespace_goes_with_the_last_container(tmp_path, namespaces, start_params):
    @asynccontextmanager
    async def opened():
        apparmor.LABEL.write_text("unconfined\n")
        backend = await ContainerBackend.open(tmp_path / "node")
        apparmor.LABEL.write_text("unconfined\n")
        try:
            yield backend
        finally:
            await backend.close()

    namespaces.mkdir(parents=True)
    async with opened() as backend:
        await backend.start(start_params())
    kept = os.listdir(namespaces)
    async with opened() as backend:
        for instance in (await backend.recover()).values():
            await instance.destroy()
    assert (len(kept), os.listdir(namespaces)) == (1, [])
