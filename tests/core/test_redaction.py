import json
from urllib.parse import quote

from hypothesis import example, given
from hypothesis import strategies as st

from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.text import cut, one_line

VALUE = "tok-BBBB2222"


@st.composite
def texts_with_values(draw):
    """Of two letters, so that values often overlap, or hold each other."""
    text = draw(st.text("XY", min_size=12, max_size=50))
    places = st.tuples(st.integers(0, len(text) - 8), st.integers(8, 14))
    return text, [text[at : at + size] for at, size in draw(st.lists(places, max_size=3))]


def hidden(text, values):
    starts = ((at, v) for v in values for at in range(len(text)) if text.startswith(v, at))
    return {place for at, value in starts for place in range(at, at + len(value))}


@given(texts_with_values(), st.integers(1, 20))
@example(("XXXXYYYYXYXYX", ["XXXXYYYY", "XXXXYYYYXYXY"]), 8)
def test_a_stream_hides_each_byte_of_a_value_and_no_other(case, size):
    text, values = case
    masking, data = Redactor(values).stream(), text.encode()
    pieces = [masking.feed(data[at : at + size]) for at in range(0, len(data), size)]
    output = b"".join([*pieces, masking.finish()])
    changed = {at for at, (old, new) in enumerate(zip(data, output, strict=True)) if old != new}
    assert changed == hidden(text, values)


@given(texts_with_values())
def test_a_text_keeps_no_part_of_values_that_overlap(case):
    text, values = case
    gone = hidden(text, values)
    kept = "".join(letter for at, letter in enumerate(text) if at not in gone)
    assert Redactor(values).text(text).replace("[redacted]", "") == kept


def test_a_stream_holds_back_only_what_could_start_a_value():
    masking = Redactor([VALUE]).stream()
    assert [masking.feed(b"$ "), masking.feed(b"a tok"), masking.feed(b"en to")] == [
        *(b"$ ", b"a ", b"token ")
    ]
    assert masking.finish() == b"to"


@given(st.integers(30, 100))
def test_a_cut_leaves_at_most_three_characters(limit):
    for text in (cut(VALUE * 20, limit), one_line(VALUE * 20, limit)):
        redacted = Redactor([VALUE]).text(text)
        assert [part for part in ("tok-", "B", "2222") if part in redacted] == []


def test_a_value_is_found_in_json_and_in_a_url():
    value = 'pa"ss\\word/+1'
    redactor = Redactor([value])
    assert json.loads(redactor.text(json.dumps([value]))) == ["[redacted]"]
    assert redactor.text(f"?key={quote(value, safe='')}&a") == "?key=[redacted]&a"


def test_keys_and_nested_values_are_redacted_and_short_values_are_not():
    redactor = Redactor([VALUE, "", "short"])
    assert redactor.data({VALUE: [("short", VALUE), 1]}) == {
        "[redacted]": [["short", "[redacted]"], 1]
    }
