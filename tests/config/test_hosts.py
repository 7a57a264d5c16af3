import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from geode_sandbox.config.hosts import PACKAGE_CLIENTS, Target, parse_rule, parse_target

labels = st.from_regex(r"[a-w][a-z0-9-]{0,8}", fullmatch=True)
names = st.lists(labels, min_size=1, max_size=4).map(".".join)
ports = st.sampled_from([80, 443]) | st.integers(1, 65535)
targets = st.builds(Target, names | st.ip_addresses().map(str), ports)


@given(targets)
@example(Target("pip", 80))
def test_the_suggested_entry_allows_the_target(target):
    assert parse_target(str(target)) == target
    assert target.entry not in PACKAGE_CLIENTS
    assert parse_rule(target.entry).matches(target)


@given(targets, targets)
def test_an_exact_entry_allows_nothing_else(target, other):
    assert parse_rule(str(target)).matches(other) == (target == other)


@given(names, ports)
def test_case_and_a_final_dot_make_no_difference(name, port):
    assert parse_target(f"{name.upper()}.:{port}") == Target(name, port)
    assert parse_rule(f"*.{name.upper()}.") == parse_rule(f"*.{name}")


@given(names, labels, ports)
def test_a_wildcard_covers_whole_labels_below_it_on_the_web_ports(name, label, port):
    rule = parse_rule(f"*.{name}")
    assert rule.matches(Target(f"{label}.{name}", port)) == (port in (80, 443))
    for other in (name, f"{label}{name}", f"{name}.{label}.x"):
        assert not rule.matches(Target(other, 443))


@given(st.text("aZ09x.:[]*-_@/%# \n\0\u00df\u3002\uff11", max_size=12) | st.text(max_size=12))
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        rule = parse_rule(text)
    except ValueError as error:
        assert "is not a host" in str(error)
    else:
        assert parse_rule(str(rule)) == rule
        assert set(rule.host) <= set("abcdefghijklmnopqrstuvwxyz0123456789.:*-_")


@pytest.mark.parametrize(
    "text",
    [
        *("", "a:0", "a:65536", "a..b", "::1", "[a.test]", "me@a.test", "a.test/x", "a*.test"),
        *("127.1", "0x7f000001", "2130706433", "010.0.0.1", "\uff11.1.1.1", "[fe80::1%eth0]"),
    ],
)
def test_what_a_resolver_could_read_in_another_way_is_refused(text):
    with pytest.raises(ValueError, match="is not a host"):
        parse_rule(text)
    with pytest.raises(ValueError):
        parse_target(text, 80)
