"""A request is either understood as the engine would, or refused."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsec
from dsec_gateways.docker import host_config, ports, translation
from dsec_gateways.docker.config import Config, HostConfig
from dsec_gateways.docker.parsing import Filters, decode

WORDS = st.text("aé=:,/-01 ", max_size=5)
ODD = st.sampled_from([None, True, -1, 0.5, 1 << 70, "\ud800", "80/tcp", "size", "HostPort"])
JSON = st.recursive(
    ODD | WORDS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(WORDS | ODD.map(str), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=30)
@given(st.lists(WORDS, max_size=3), st.integers(0, 1 << 60), st.sampled_from([str, str.lower]))
def test_keys_have_any_case_and_null_is_the_default(words, memory, case):
    host = {case("Memory"): memory, "PidsLimit": None, "PortBindings": {"80": None}, "Later": 1}
    body = {case("Cmd"): words, "Env": None, "Labels": {"Cmd": None}, case("HostConfig"): host}
    config = decode(json.dumps(body).encode(), Config)
    expected = HostConfig(memory=memory, port_bindings={"80": []}, others={"Later": 1})
    assert config == Config(cmd=words, labels={"Cmd": ""}, host_config=expected)
    assert msgspec.convert(msgspec.to_builtins(config), Config) == config


@settings(max_examples=200)
@given(
    st.sampled_from(Config.__struct_encode_fields__),
    st.sampled_from([*HostConfig.__struct_encode_fields__, "Privileged", "IpcMode"]),
    JSON,
    st.booleans(),
)
def test_a_damaged_create_is_refused_or_translated(field, host_field, value, is_of_host):
    body = {"Cmd": ["true"]} | (
        {"HostConfig": {host_field: value}} if is_of_host else {field: value}
    )
    with suppress(dsec.InvalidRequest):
        config = decode(json.dumps(body).encode(), Config)
        host_config.check(config)
        assert not (is_of_host and host_field == "Privileged" and value)
        assert translation.options("name", config, config)["command"] == config.argv
        assert all(0 <= it.first <= it.last < 1 << 16 for it in ports.publications(config))


@pytest.mark.parametrize("body", [b"[1]", b"{", b"\xff", b"[" * 100_000], ids=range(4))
def test_what_is_no_json_object_is_refused(body):
    with pytest.raises(dsec.InvalidRequest, match="invalid JSON"):
        decode(body, Config)


@settings(max_examples=30)
@given(st.dictionaries(st.sampled_from("abc"), WORDS), st.lists(WORDS, max_size=2), st.booleans())
def test_both_forms_of_a_filter_need_all_of_its_labels(labels, extra, as_go):
    wanted = [*labels, *(f"{name}={value}" for name, value in labels.items())]
    wanted += [f"d{each}" for each in extra]
    text = json.dumps({"label": dict.fromkeys(wanted, True) if as_go else wanted})
    assert Filters.parse(text, ["label"]).matches_labels(labels) == (not extra)
    with pytest.raises(dsec.InvalidRequest, match="invalid filter 'label'"):
        Filters.parse(text, ["name"])


def test_the_manual_says_what_becomes_of_each_field():
    page = (Path(__file__).parents[3] / "docs/docker-api.md").read_text()
    for word, names in (("Ignored", host_config.IGNORED), ("Refused", host_config.REFUSED)):
        row = next(line for line in page.splitlines() if line.startswith(f"| **{word}**"))
        assert [name for name in names if f"`{name}`" not in row] == []
