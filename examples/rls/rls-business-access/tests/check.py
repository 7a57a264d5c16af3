"""The 18 checks, in order, as a role that is neither a superuser nor the tables' owner."""

import hashlib
import subprocess
import sys

TABLES = "users", "channels", "channel_moderators", "posts", "comments"


def psql(role, *statements):
    """The last statement's output, or None after an error."""
    command = ["psql", "--host=127.0.0.1", f"--username={role}", "-XAtq", "-vON_ERROR_STOP=1"]
    command += [*(f"--command={each}" for each in statements), "social"]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def key(name):
    return f"'{hashlib.md5(name.encode()).hexdigest()}'"


def ask(user, statement):
    caller = key(user) if user else "''"
    return psql("checker", f"SET app.current_user_id = {caller}", statement)


def can(user, change):
    return bool(ask(user, f"{change} RETURNING 1"))


def update(table, column, row):
    return f"UPDATE {table} SET {column} = {column} || '.' WHERE id = {key(row)}"


def appoint(channel, user):
    return f"INSERT INTO channel_moderators VALUES ({key(channel)}, {key(user)})"


def checks():
    for table in TABLES:
        flag = ask("", f"SELECT relrowsecurity FROM pg_class WHERE oid = '{table}'::regclass")
        yield f"{table} has row-level security", flag == "t"
    yield "Alice can update her profile", can("alice", update("users", "email", "alice"))
    yield "Alice cannot update Bob's", not can("alice", update("users", "email", "bob"))
    general = update("channels", "description", "general")
    yield "Alice can update her channel", can("alice", general)
    yield "Charlie cannot", not can("charlie", general)
    post = update("posts", "content", "Welcome")
    yield "Alice can update her post", can("alice", post)
    yield "Bob, a moderator, can too", can("bob", post)
    yield "Eve cannot", not can("eve", post)
    comment = update("comments", "content", "Thanks")
    yield "Bob can update his comment", can("bob", comment)
    yield "Alice, whose post it is on, can too", can("alice", comment)
    yield "Alice can appoint a moderator", can("alice", appoint("general", "charlie"))
    yield "Charlie cannot appoint himself", not can("charlie", appoint("tech-talk", "charlie"))
    seen = [ask(user, "SELECT count(*) FROM posts") for user in ("alice", "eve", "charlie")]
    yield "Alice, Eve and Charlie see 3, 3 and 4 posts", seen == ["3", "3", "4"]
    names = ask("", "SELECT string_agg(username, ' ' ORDER BY username) FROM users")
    yield "A stranger sees the public profiles", names == "alice bob diana"


grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO checker"
if psql("postgres", "CREATE ROLE checker LOGIN", grant) is None:
    sys.exit("The role that runs the checks could not be made.")
results = list(checks())
for number, (claim, holds) in enumerate(results, 1):
    print(f"{number:2} {'ok    ' if holds else 'FAILED'} {claim}")
passed = sum(holds for _, holds in results)
print(f"{passed} of {len(results)} passed")
sys.exit(passed != len(results))
