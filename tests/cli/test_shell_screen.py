"""What of a container's output may reach the user's terminal."""

import random
from itertools import pairwise

import pytest

from geode_sandbox.core.text import ScreenFilter

PIECES = [
    *[b"\x1b", b"\x1b[", b"\x1b]", b"\x1b]52;c;aGk=", b"\x1bP", b"\x1b\\", b"\xc2", b"\xc2\x9d"],
    *[b"\x07", b"\0", b"\n", b"\x7f", b"\x18", b"\x9b", b"\xa0", b"[", b"]", b"21", b" "],
    *[b"t", b"i", b"k", b"m", b"_"],
]


def filtered(data, cuts=()):
    screen, edges = ScreenFilter(), [0, *sorted(cuts), len(data)]
    return b"".join(screen.feed(data[a:b]) for a, b in pairwise(edges))


def reaches_past_the_screen(data):
    """Read as a terminal does, which goes on with a sequence after a control character in it."""
    state = "text"
    for letter in data.decode(errors="replace"):
        if "\x80" <= letter <= "\x9f":
            return True
        if letter in "\x18\x1b":
            state = "escape" if letter == "\x1b" else "text"
        elif state == "escape" and " " <= letter <= "~":
            if letter in "]PX^_k":
                return True
            state = "control" if letter == "[" else "text"
        elif state == "control" and "@" <= letter <= "~":
            if letter in "ti":
                return True
            state = "text"
    return False


def test_no_output_reaches_past_the_screen_however_it_is_cut():
    chance, harmful = random.Random(1), 0
    for _ in range(20_000):
        data = b"".join(chance.choices(PIECES, k=chance.randint(1, 10)))
        cuts = chance.choices(range(len(data)), k=chance.randint(0, 4))
        assert not reaches_past_the_screen(filtered(data, cuts)), (data, cuts)
        harmful += reaches_past_the_screen(data)
    assert harmful > 5_000


def test_what_draws_the_screen_is_kept_however_it_is_cut():
    data = "\x1b[?1049h\x1b[38;2;1;2;3m\x1b(0q\x1b(B\x1b7\x1b[2 q£é漢\r\n\x1bM\x1b=\x07.".encode()
    for cut in range(len(data)):
        assert filtered(data, [cut]) == data


@pytest.mark.parametrize("end", [b"\x07", b"\x1b\\"])
def test_a_long_clipboard_text_is_dropped_whole(end):
    data = b"a\x1b]52;c;" + b"QUJD" * 10_000 + end + b"b"
    assert filtered(data, [*range(0, len(data), 1000), len(data) - 2]) == b"a\x18b"
