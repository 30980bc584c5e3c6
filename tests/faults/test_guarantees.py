import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def defined_in(folder):
    sources = "".join(path.read_text() for path in folder.rglob("test_*.py"))
    return set(re.findall(r"def (test_\w+)\(", sources))


def test_the_page_names_only_tests_that_exist_and_every_fault_test():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "guarantees.md").read_text()))
    assert not named - defined_in(ROOT / "tests")
    assert defined_in(ROOT / "tests" / "faults") - named == {
        test_the_page_names_only_tests_that_exist_and_every_fault_test.__name__
    }
