"""A request to `/run_code` is either understood as it was meant, or refused."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsec
from dsec_gateways.sandbox_fusion.languages import LANGUAGES
from dsec_gateways.sandbox_fusion.messages import MAX_SECONDS, parse

PATHS = st.text("ab/. é'$", min_size=1, max_size=8)
VALID = st.fixed_dictionaries(
    {"code": st.text(max_size=20), "language": st.sampled_from(list(LANGUAGES))},
    optional={
        "stdin": st.none() | st.text(max_size=20),
        "compile_timeout": st.integers(0, MAX_SECONDS),
        "run_timeout": st.floats(0, MAX_SECONDS),
        "memory_limit_MB": st.integers(-1, 1 << 20),
        "fetch_files": st.lists(PATHS, max_size=3),
        "unknown": st.integers(),
    },
)
FIELDS = [
    "code",
    "language",
    "stdin",
    "compile_timeout",
    "run_timeout",
    "memory_limit_MB",
    "files",
    "fetch_files",
]
ODD = st.sampled_from(
    [None, True, -1, 1e400, 1 << 70, "nan", "inf", "", "\ud800", [""], ["\0"], {"a": "é"}, {"a": 1}]
)


@settings(max_examples=30)
@given(VALID, st.dictionaries(PATHS, st.none() | st.binary(max_size=80), max_size=3))
def test_a_valid_request_keeps_its_values_and_gets_sandbox_fusions_defaults(fields, files):
    encoded = {path: data and base64.encodebytes(data).decode() for path, data in files.items()}
    encoded |= {path: "" for path, data in files.items() if data == b""}
    request = parse(json.dumps(fields | {"files": encoded}).encode())
    assert (request.code, request.language) == (fields["code"], fields["language"])
    assert request.stdin == fields.get("stdin")
    assert request.compile_timeout == fields.get("compile_timeout", 10)
    assert request.run_timeout == fields.get("run_timeout", 10)
    assert request.memory_limit_mb == fields.get("memory_limit_MB", -1)
    assert list(request.fetch_files) == fields.get("fetch_files", [])
    assert request.decoded_files() == {p: data for p, data in files.items() if data is not None}


@given(st.sampled_from(FIELDS), ODD, st.integers(0, 80), st.binary(max_size=2))
def test_a_damaged_request_is_refused_or_within_the_limits(field, value, at, noise):
    body = json.dumps({"code": "pass", "language": "python", field: value}).encode()
    try:
        request = parse(body[:at] + noise + body[at:])
        request.decoded_files()
    except dsec.InvalidRequest:
        return
    assert request.language in LANGUAGES
    assert 0 <= request.run_timeout <= MAX_SECONDS
    assert 0 <= request.compile_timeout <= MAX_SECONDS
    assert all(path and "\0" not in path for path in request.fetch_files)
    assert request.code.encode().decode() == request.code


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"language": "python"}', "`code`"),
        (b'{"code": "", "language": "cuda"}', "'cuda' is not supported"),
        (b'{"code": "", "language": "python", "run_timeout": "nan"}', "run_timeout"),
        (b'{"code": "", "language": "python", "files": {"a": "x"}}', "'a' is not base64"),
        (b'{"unknown": ' + b"[" * 100_000, "recursion|truncated"),
    ],
    ids=["missing", "language", "nan", "base64", "nested"],
)
def test_a_refusal_names_its_cause(body, cause):
    with pytest.raises(dsec.InvalidRequest, match=cause):
        parse(body).decoded_files()
