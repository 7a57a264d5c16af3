"""The pages, their fenced blocks, and the way that a test claims one.

    @examples("commands.md: exec --id", "tools.md: edit_file")
    def test_something(reader, blocks):

A claim is a page, and a phrase that just one of its blocks holds. The fixture `blocks` gives their
text, or `block` where there is one. A block that no test claims fails `test_pages.py`.
"""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@cache
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def inline(page, *kinds):
    parts = (part for token in tokens(PAGES[page]) for part in token.children or ())
    return [part for part in parts if part.type in kinds]


def fences(page):
    return [token for token in tokens(PAGES[page]) if token.type in ("fence", "code_block")]


def examples(*claims):
    def claim(test):
        test.claims = claims
        return test

    return claim


def claimed(claim):
    page, _, phrase = claim.partition(": ")
    found = [fence for fence in fences(page) if phrase in fence.content]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {phrase!r}. Mend the claim."
    return found[0]


def commands(text):
    """Each command of a shell block, on one line."""
    lines = re.sub(r"\\\n\s*", "", text).splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def command_with(phrase, text):
    (found,) = (each for each in commands(text) if phrase in each)
    return found


def uncommented(command):
    return re.sub(r"\s+# .*", "", command)
