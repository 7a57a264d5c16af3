import random
import string

import pytest

from geode_sandbox.sandbox.packages.tokens import holds_token

NAMES = """
/archive/debian/20240101T000000Z/ /MachineLearningTeam2/pythonrepositories/simple
/api/v4/projects/48213907/packages/pypi/simple /artifactory/api/pypi/pypi-virtual/simple
/whl/nightly/cu128 /whl/rocm6.2 /whl/torch-2.1.0+cu121.html /root/pypi/+simple/ /repository/npmjs/
/wheels/manylinux2014_aarch64 /ppc64le/simple /myorg/MyProject/_packaging/PyPIMirror/pypi/simple/
/debian-security /pypi/web/simple /MyOrgDevFeed /python311/simple /pkgsrc/simple /jp6/cu126
"""


@pytest.mark.parametrize("path", NAMES.split())
def test_a_name_is_no_token(path):
    assert not holds_token(path, has_login=False)


@pytest.mark.parametrize("path", ["/kQzXhunterTbWmRp/team", "/t/0f3a9c1e7b5d2468ac/", "/s?key=a"])
def test_a_login_excuses_no_long_token(path):
    assert holds_token(path, has_login=True)


@pytest.mark.parametrize(
    ("letters", "length", "most"),
    [
        ("0123456789abcdef", 8, 30),
        ("0123456789abcdef", 12, 0),
        (string.ascii_letters + string.digits, 8, 200),
        (string.ascii_letters + string.digits, 12, 70),
        (string.ascii_letters + string.digits, 20, 5),
    ],
)
def test_few_of_a_thousand_random_tokens_pass_for_names(letters, length, most):
    choose = random.Random(0).choices
    paths = (f"/{''.join(choose(letters, k=length))}/simple" for _ in range(1000))
    assert sum(not holds_token(path, has_login=False) for path in paths) <= most
