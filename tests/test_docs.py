"""Every Python block of the README and the manual runs as written."""

import re
from pathlib import Path

import api_page
import pytest

import mps_transforms
from mps_transforms._cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The source of each Python block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def case(page):
    source = "".join(blocks(page))
    marks = [pytest.mark.only_on("mps")] if re.search(r"""["']mps["':]""", source) else []
    marks += [pytest.mark.xdist_group("ray")] if 'backend="ray"' in source else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page)])
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if page.name in ("README.md", "api.md"):
        assert main(["ppo", "--frames", "128"]) == 0  # These pages load the checkpoint of a run.
    namespace = {"__name__": "__main__"}
    for source in blocks(page):
        exec(compile(source, str(page), "exec"), namespace)
    assert any(getattr(value, "__module__", "").startswith("mps_transforms") for value in namespace.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_is_fenced_in_a_way_that_escapes_the_run(page):
    fences = re.findall(r"^[ >]*(?:```+|~~~+) *py", page.read_text(encoding="utf-8"), re.MULTILINE | re.IGNORECASE)
    assert len(fences) == len(blocks(page))


def test_the_api_page_is_current_and_has_an_example_for_each_public_name():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.page(), "Run `make api`."
    assert set(api_page.NAMES) == set(mps_transforms.__all__)
    assert len(blocks(api_page.PAGE)) == 1 + len(api_page.NAMES)
