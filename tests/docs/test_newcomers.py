"""The slips that someone makes with the first commands that they have read about."""

from tests.docs.command_line import all_commands


def test_a_run_in_a_plain_folder_says_that_its_files_are_left_out(reader):
    (reader.here / "notes.txt").touch()
    reader.use(reader.replay(["ls"], "Done."))
    assert "`--repo .`" in reader.run("gsb run Look")
    copied = reader.run("gsb run Look --repo .; gsb log --full")
    assert "notes.txt" in copied and "`--repo .`" not in copied


def test_exec_of_a_quoted_command_line_says_how_to_get_a_shell(reader):
    assert "exec -- sh -c 'ls -l'" in reader.run("gsb exec 'ls -l'", code=127)


def test_the_help_cuts_no_summary_short(reader):
    groups = [path for path, command in all_commands().items() if hasattr(command, "commands")]
    shown = "".join(reader.run(f"COLUMNS=80 gsb {' '.join(path)} --help") for path in groups)
    assert [line for line in shown.splitlines() if line[:2] == "  " and line[-3:] == "..."] == []
