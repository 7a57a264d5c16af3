import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from geode_sandbox.guest.files.editing import edit, replace
from geode_sandbox.guest.files.job import Job

ANY_BYTES = st.lists(
    st.sampled_from([b"\r\n", b"\n", b"\r", b"\xef\xbb\xbf", b"\xe9", b"\0", b"a"])
)
LINE = st.text("ab \\$.*é", max_size=4)
ENDING = st.sampled_from(["\n", "\r\n"])


@given(ANY_BYTES.map(b"".join), ANY_BYTES.map(b"".join), LINE, LINE)
def test_no_byte_outside_the_old_text_changes(head, tail, old, new):
    old = f"<{old}>"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "f")
        path.write_bytes(head + old.encode() + tail)
        edit(Job({"old": old, "new": new, "all": False}, str(path), iter(()), print))
        assert path.read_bytes() == head + new.encode() + tail


@given(st.lists(LINE, min_size=1), st.lists(LINE, min_size=1), ENDING, st.booleans())
def test_a_newline_stands_for_the_files_own_ending(old, new, ending, written_out):
    text = f"x{ending}<{ending.join(old)}>{ending}"
    given_old = (ending if written_out else "\n").join(old)
    edited, _ = replace(text, f"<{given_old}>", "\n".join(new), every=False)
    assert edited == f"x{ending}{ending.join(new)}{ending}"


@given(st.lists(st.tuples(LINE, ENDING), min_size=1), st.data())
def test_lines_quoted_only_for_context_keep_their_endings(lines, data):
    def joined(rows, ending=None):
        return "<" + "".join(line + (ending or own) for line, own in rows)

    changed, number = list(lines), data.draw(st.integers(0, len(lines) - 1))
    changed[number] = "changed", lines[number][1]
    edited, _ = replace(joined(lines), joined(lines, "\n"), joined(changed, "\n"), every=False)
    assert edited == joined(changed)
