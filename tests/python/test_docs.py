"""Runs every code block of the README and the docs."""

import contextlib
import re

import pytest
from native import ROOT
from snippets import Page, blocks_of

PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {path: blocks_of(path.read_text()) for path in PAGES}


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Keeps one page open at a time."""
    current = {}
    with contextlib.ExitStack() as stack:

        def get(path):
            if path not in current:
                stack.close()
                current.clear()
                page = Page(BLOCKS[path], tmp_path_factory.mktemp(path.stem))
                current[path] = stack.enter_context(contextlib.closing(page))
            return current[path]

        yield get


@pytest.mark.parametrize(
    ("path", "block"),
    [
        pytest.param(path, block, id=f"{path.relative_to(ROOT)}:{block.line}")
        for path, blocks in BLOCKS.items()
        for block in blocks
    ],
)
def test_snippet(path, block, open_page):
    open_page(path).check(block)


@pytest.mark.parametrize(
    ("marker", "language", "code", "complaint"),
    [
        ("", "python", "import slantile\nslantile.matmul()", "TypeError"),
        ("", "python", "import os\nos._exit(0)", "died"),
        ("", "sh", "slantile nonsense\ntrue", "invalid choice"),
        ("", "c", "int main(void) { return 3; }", "snippet"),
        ("", "rust", "fn main() {}", "no way to run"),
        ("skip", "sh", "true", "wrong argument"),
        ("ignore", "sh", "true", "unknown marker"),
        ("signatures", "python", "st.dot(x, y)\nst.tile_order(rows, cols)", "tile_order takes"),
        ("excerpt: LICENSE", "c", "int main", "not part of"),
    ],
)
def test_a_wrong_snippet_fails(marker, language, code, complaint, tmp_path):
    (block,) = blocks_of(f"Text.\n\n<!-- snippet {marker} -->\n```{language}\n{code}\n```\n")
    with (
        contextlib.closing(Page([block], tmp_path)) as page,
        pytest.raises(AssertionError, match=complaint),
    ):
        page.check(block)


def test_the_stated_oldest_versions_are_the_declared_ones():
    declared, page = (ROOT / "pyproject.toml").read_text(), (ROOT / "docs/install.md").read_text()
    names = {
        "Python": 'python = "',
        "NumPy": "numpy",
        "PyTorch": "torch",
        "transformers": "transformers",
    }
    for name, key in names.items():
        assert f"{name} {re.search(f'{key}>=([0-9.]+)', declared)[1]} " in page
