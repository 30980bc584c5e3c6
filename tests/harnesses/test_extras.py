"""Here, unlike in the harnesses' environment, none of them is installed."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("inspect_ai", "inspect"),
        ("harbor", "harbor"),
        ("mini_swe_agent", "mini-swe-agent"),
        ("swebench", "mini-swe-agent"),
    ],
)
def test_a_missing_extra_says_what_to_install(module, extra):
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"dsec.harnesses.{module}")
