"""What a restarted gateway keeps."""

import tempfile

import pytest

import dsec
from dsec_gateways import profile, server
from tests.gateways.gateway import gateway, send


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def start(*settings):
    with profile.claimed(*settings) as own:
        listener, token = own.listen("127.0.0.1", 0)
        with listener:
            return listener.getsockname()[1], token.text, own.socket


def test_a_killed_gateway_comes_back_with_its_variables_and_makes_no_image(cluster, client):
    with gateway(cluster, "--job", "restarted", image=None) as first:
        first.kill()
    with gateway(cluster, "--job", "restarted", image=None) as second:
        assert second.variables == first.variables
        assert send(first.url.replace("run_code", "v1/ping")) == (200, "pong")
    assert not client.sql("select 1 from sandboxes where job = 'restarted'")


def test_other_settings_and_a_second_gateway_have_profiles_of_their_own():
    first = start("job")
    assert start("job") == first
    assert not {*start("other")[1:]} & {*first}
    with profile.claimed("job"):
        second = start("job")
        assert start("job") == second
    assert not {*second[1:]} & {*first}


def test_the_token_changes_if_another_program_took_the_port():
    port, token, _ = start()
    with server.listen("127.0.0.1", port):
        moved = start()
    assert (moved[0] != port, moved[1] != token, start()) == (True, True, moved)


def test_a_folder_that_others_can_read_is_refused():
    start()[2].parent.chmod(0o755)
    with pytest.raises(dsec.Unavailable, match="not a private folder"):
        start()
