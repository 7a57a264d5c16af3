import json

import pytest
from mcp import types

from geode_sandbox.mcp_client.replies import read_result


@pytest.mark.parametrize(
    ("texts", "structured", "is_repeat"),
    [
        (['{"a": 1}'], {"a": 1}, True),
        (["one"], {"result": "one"}, True),
        (["true"], {"result": True}, True),
        (["one", '{"a": 2}'], {"result": ["one", {"a": 2}]}, True),
        (["[1, 2]"], {"result": [1, 2]}, True),
        (["Found 2 rows."], {"result": [1, 2]}, False),
        (["Done."], {"id": 7}, False),
        ([], {"result": []}, False),
    ],
)
def test_structured_content_is_left_out_only_where_the_text_has_it(texts, structured, is_repeat):
    content = [types.TextContent(text=text) for text in texts]
    reply = read_result(types.CallToolResult(content=content, structured_content=structured))
    assert reply.text == "\n".join(texts if is_repeat else [*texts, json.dumps(structured)])
