"""An image is surveyed once for each state folder, which costs a walk and a restart."""

from contextlib import contextmanager

from geode_sandbox.store.state import open_state

_rows = set()


@contextmanager
def shared_surveys():
    """The current state folder gets those of this process's earlier tests, and adds its own."""
    database = open_state().receipts
    for row in _rows:
        database.query("INSERT OR IGNORE INTO surveys VALUES (?, ?, ?)", *row)
    yield
    _rows.update(database.query("SELECT * FROM surveys"))
