import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geode_sandbox.core.text import cut, gist, one_line, printable

hostile = st.text(st.sampled_from("\x1b\x07\x9b\r\b[]0;2Jm\\\n\t\u202e\udc80é") | st.characters())


def controls(text):
    return {each for each in text if unicodedata.category(each) in ("Cc", "Cs") or each == "\u202e"}


@given(hostile)
def test_no_control_code_survives(text):
    assert controls(printable(text)) <= {"\n", "\t"}
    assert controls(one_line(text)) == set()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[31mred\x1b[0m\r\n", "red\n"),
        ("a\x1b]52;c;eA==\x07b", "ab"),
        ("\x1b]0;never ended\nnext", "0;never ended\nnext"),
        ("é\t日本", "é\t日本"),
    ],
)
def test_printable_keeps_the_text(text, shown):
    assert printable(text) == shown


def test_one_line_spells_out_what_would_hide():
    assert one_line("rm x\r\x1b[Kls\n") == r"rm x\r\x1b[Kls\n"


def test_a_cut_is_labelled():
    assert cut("abcdefghij", 4) == "ab\n[6 characters were cut here]\nij"
    assert cut("abcd", 4) == "abcd"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"url": "https://example.org/a", "offset": 5}, "https://example.org/a"),
        ({"role": "reviewer", "task": "Look\nhard"}, "Look\\nhard"),
        ({"name": "review", "arguments": "the parser"}, "review the parser"),
        ({"text": ":wq", "keys": ["Enter"], "close": True}, ":wq Enter close"),
        ({"action": "click", "x": 1, "y": 2}, "click x=1 y=2"),
        ({"add": [{"id": "1", "name": "Read"}, {"id": "2", "name": "Fix"}]}, "add 1 Read; 2 Fix"),
        ({"update": [{"id": "1", "state": "completed", "note": "x"}]}, "update 1 completed"),
    ],
)
def test_a_gist_says_what_a_call_is_about(arguments, shown):
    assert gist(arguments, 80) == shown
