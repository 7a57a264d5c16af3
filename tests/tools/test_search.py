import pytest

from tests.tools.calls import in_the_shared_loop, sh

pytestmark = in_the_shared_loop

TREE = r"""
mkdir -p src/deep .git node_modules/p .venv built
for f in a.py .hidden src/b.py src/c.h src/deep/d.py .git/e.py node_modules/p/f.py .venv/g.py \
    built/h.py; do echo needle > $f; done
echo built > .gitignore; ln -s .. src/up; printf 'needle\0' > binary
"""


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"pattern": "*.py"}, "a.py"),
        ({"pattern": "**/*.py"}, "a.py built/h.py src/b.py src/deep/d.py"),
        ({"pattern": "src/*.{py,h}"}, "src/b.py src/c.h"),
        ({"pattern": "?.[h]", "path": "src"}, "src/c.h"),
        ({"pattern": "/workspace/src/d*/"}, "src/deep"),
        ({"pattern": "node_modules/**/*.py"}, "node_modules/p/f.py"),
        ({"pattern": "**/.hid*"}, ".hidden"),
    ],
)
async def test_glob(box, arguments, found):
    await sh(box, TREE)
    assert (await box.call("glob", **arguments)).output.split("\n") == found.split()


async def test_glob_says_when_there_is_nothing_or_too_much(box):
    assert (await box.call("glob", pattern="*")).output == "[No paths match.]"
    assert "not a folder" in (await box.call("glob", pattern="*", path="absent")).output
    assert "alternatives" in (await box.call("glob", pattern="{a,b}" * 40)).output
    await sh(box, "touch {1..150}")
    assert "[Cut: 100 of 150 paths." in (await box.call("glob", pattern="*")).output


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({}, ".hidden a.py src/b.py src/c.h src/deep/d.py"),
        ({"glob": "*.py"}, "a.py src/b.py src/deep/d.py"),
        ({"path": "src/deep"}, "src/deep/d.py"),
        ({"path": "/workspace/a.py"}, "a.py"),
        ({"path": "built"}, "built/h.py"),
        ({"path": "node_modules"}, "node_modules/p/f.py"),
        ({"glob": "node_modules/**"}, "node_modules/p/f.py"),
        ({"glob": "./src/*.py"}, "src/b.py"),
        ({"glob": "/workspace/*.py"}, "a.py"),
        ({"path": "src", "glob": "deep/*.py"}, "src/deep/d.py"),
        ({"path": "/workspace/src/", "glob": "src/*.h"}, "src/c.h"),
        ({"path": "./src", "glob": "!deep/**"}, "src/b.py src/c.h"),
    ],
)
async def test_grep_searches_the_projects_own_files_unless_told_otherwise(box, arguments, found):
    await sh(box, TREE)
    result = await box.call("grep", pattern="(?i)NEED.e$", **arguments)
    assert result.output.splitlines() == [f"{path}:1:needle" for path in found.split()]


async def test_greps_glob_starts_at_a_path_with_any_name(box):
    await sh(box, "mkdir -p '/tmp/[id]/a'; echo x | tee '/tmp/[id]/a/f' > '/tmp/[id]/f'")
    result = await box.call("grep", pattern="x", path="/tmp/[id]", glob="a/*")
    assert result.output == "/tmp/[id]/a/f:1:x\n"


async def test_grep_takes_no_argument_for_an_option(box):
    await sh(box, r"printf -- '--help\r\n' | tee ./- > ./--version")
    for path in "-", "--version":
        assert (await box.call("grep", pattern="--help$", path=path)).output == f"{path}:1:--help\n"


async def test_grep_reports_bad_input(box):
    for arguments, words in (
        ({"pattern": "("}, "unclosed group"),
        ({"pattern": "x", "path": "absent"}, "No such file"),
        ({"pattern": "x", "glob": "["}, "glob"),
        ({"pattern": "x" * 200_000}, "too long"),
    ):
        result = await box.call("grep", **arguments)
        assert result.status == "error" and words in result.output


async def test_grep_cuts_a_flood_at_a_whole_line(box):
    await sh(box, "seq 200000 > many")
    *lines, label = (await box.call("grep", pattern=".")).output.splitlines()
    assert lines == [f"many:{number}:{number}" for number in range(1, len(lines) + 1)]
    assert label.startswith("[Cut:") and 1000 < len(lines) < 3000


async def test_a_name_with_a_newline_stays_on_its_line(box):
    await sh(box, r"""echo x | tee a $'b\nc' $'d\n\ne:1:x' shut > z; chmod 0 shut""")
    names = ["a", r"b\nc", r"d\n\ne:1:x", "z"]
    *found, remark = (await box.call("grep", pattern="x")).output.splitlines()
    assert found == [f"{name}:1:x" for name in names]
    assert remark.endswith("./shut: Permission denied (os error 13)")
    assert (await box.call("glob", pattern="[!s]*")).output.splitlines() == names


async def test_grep_sets_its_remark_on_a_binary_file_apart(box):
    await sh(box, r"(echo x; seq 100000; printf '\0') > a; echo x | tee b > c")
    *found, remark = (await box.call("grep", pattern="x")).output.splitlines()
    assert found == ["a:1:x", "b:1:x", "c:1:x"] and "binary file" in remark


async def test_grep_stops_once_it_has_more_than_it_can_show(box):
    await sh(box, "seq 7000 | tee many-{1..150} > /dev/null")
    result = await box.call("grep", pattern=".")
    assert result.status == "ok" and "[Cut:" in result.output and not result.notes
    # The guest's log of the search is as long as what it read of the output.
    sizes = await box.call("bash", command="stat -c %s $(ls -t /.geode-run/output-* | head -1)")
    assert int(sizes.output) < 8 * 2**20
