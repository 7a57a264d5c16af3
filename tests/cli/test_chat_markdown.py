import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from geode_sandbox.cli.chat.markdown import MarkdownStream


def rendered(*pieces, width=60):
    console = Console(file=io.StringIO(), width=width, soft_wrap=True, force_terminal=False)
    stream = MarkdownStream(console)
    for piece in pieces:
        stream.feed(piece)
        stream.unfinished(5)
    stream.finish()
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "__init__.py, _a_ and <tags> <!-- too -->",
        "f(*args, **kwargs) and g(**a, **b), 2*3*4, x**2 + y**2",
        "**/*.py and src/**/a/**",
        r"C:\_x\.y &amp; [bold]a[/] :smile: ~~b~~",
        "[a]: http://b.invalid\n[c](d) ![e](f)",
        "7. seven\n7. again\n#include <a>\n---",
        "```md\n# **kept** `as` | it | is\n\n\n- here\n```",
        "| not | a table |",
    ],
)
def test_what_only_looks_like_a_mark_is_kept(text):
    assert rendered(text) == f"{text}\n"


def test_marks_become_styles():
    text = "# Title\n\n\n- **Bold `code`**: more\n\n|a|b|\n|-|-|\n|1|2|3|"
    lines = [line.split() for line in rendered(text).splitlines() if "─" not in line]
    assert lines == [["Title"], [], ["•", "Bold", "code:", "more"], [], ["a", "b"], ["1", "2", "3"]]


WORDS = [
    "a",
    "bc",
    "x" * 70,
    " ",
    "\n",
    "\r",
    "*",
    "**",
    "`",
    "```",
    "_",
    "#",
    "- ",
    "|",
    "<",
    "~~~",
]
CODES = ["\x1b[2J", "\x1b]0;\x07", "\x9b", "\x08", "\u202e"]


@given(st.lists(st.sampled_from([*WORDS, *CODES, "|-|-|\n"])).map("".join), st.integers(1, 7))
def test_no_letter_is_lost_and_no_code_passes_however_it_is_cut(text, size):
    shown = rendered(*(text[at : at + size] for at in range(0, len(text), size)))
    assert shown == rendered(text)
    assert not re.search("[\x00-\x09\x0b-\x1f\x9b\u202e]", shown)
    assert [shown.count(each) for each in "abcx_<"] == [text.count(each) for each in "abcx_<"]
