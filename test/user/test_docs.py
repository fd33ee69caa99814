"""The manual's Python examples run, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

import sdpa_memeff

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run_in_order(page, monkeypatch):
    text, module = PAGES[page], types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)  # The compiler imports a function's module.
    if "import transformers" in text:
        pytest.importorskip("transformers")
        pytest.importorskip("psutil")  # By which transformers 5.17 sizes its paged cache on a CPU.
    try:
        for example in EXAMPLE.finditer(text):
            lines_before = "\n" * text.count("\n", 0, example.start(1))  # So that a traceback points into the page.
            exec(compile(lines_before + example[1], ROOT / page, "exec"), vars(module))
    finally:
        sdpa_memeff.disable()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", EXAMPLE.sub("", PAGES[page]))
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []
