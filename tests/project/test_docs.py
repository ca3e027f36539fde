"""The manual's code runs, its links lead somewhere, and its reference is whole."""

import re
import shutil

import pytest
from support import ROOT, python

import runtime
import scheduler

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_a_pages_code_runs_as_one_script(page, tmp_path):
    for sign, module in {"distributed": "distributed", ".draw(": "graphviz"}.items():
        if sign in code_of(page):
            pytest.importorskip(module)
    if ".draw(" in code_of(page) and not shutil.which("dot"):
        pytest.skip("needs Graphviz's dot program")
    result = python(code_of(page), tmp_path, first=[ROOT])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_name_for_users():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    assert {*runtime.__all__, *scheduler.__all__} <= listed
