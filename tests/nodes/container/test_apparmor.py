"""Plain files stand for AppArmor's, so this checks what the node asks for and no more."""

import os
from contextlib import closing

import pytest

from dsec_nodes.isolation import apparmor
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.isolation.plan import Plan


@pytest.mark.parametrize(
    ("label", "has_policy", "request_"),
    [
        ("unconfined\n", True, "changeprofile :dsec:"),
        ("unconfined\n", False, ""),
        ("operators (enforce)\n", True, ""),
    ],
)
def test_the_launcher_enters_an_empty_namespace(tmp_path, monkeypatch, label, has_policy, request_):
    monkeypatch.setattr(apparmor, "LABEL", tmp_path / "current")
    monkeypatch.setattr(apparmor.linux, "mount_detached", lambda *_, **__: os.open(tmp_path, 0))
    if has_policy:
        (tmp_path / "apparmor/policy/namespaces").mkdir(parents=True)
    apparmor.LABEL.write_text(label)
    apparmor.leave_host_profiles(plan := Plan())
    apparmor.LABEL.write_text("")
    plan.call("getpid")
    with closing(Launcher(plan)):
        assert apparmor.LABEL.read_text() == request_
    assert (tmp_path / "apparmor/policy/namespaces/dsec").is_dir() == bool(request_)
