import pytest
from aiohttp import test_utils, web

from geode_sandbox.web.guard import guard

RIGHT = {"Authorization": "Bearer sesame"}


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", RIGHT, 200),
        ("/", {"Authorization": "bearer  sesame"}, 200),
        ("/", RIGHT | {"Host": "LOCALHOST:9", "Origin": "http://localhost:9"}, 200),
        ("/", RIGHT | {"Host": "[::1]:9"}, 200),
        ("/healthz", {}, 200),
        ("/", {}, 401),
        ("/absent", {}, 401),
        ("/", {"Authorization": "Bearer sesam"}, 401),
        ("/", {"Authorization": "Bearer sésame"}, 401),
        ("/", {"Authorization": "Basic sesame"}, 401),
        ("/", RIGHT | {"Host": "example.invalid"}, 403),
        ("/", RIGHT | {"Host": "localhost.example.invalid:9"}, 403),
        ("/", RIGHT | {"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ("/", RIGHT | {"Origin": "null"}, 403),
    ],
)
async def test_only_the_tokens_holder_is_served(path, headers, status):
    async def hello(_):
        return web.json_response({})

    app = web.Application(middlewares=[guard("sesame", open_paths=["/healthz"])])
    app.add_routes([web.get("/", hello), web.get("/healthz", hello)])
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        response = await client.get(path, headers=headers)
        assert (response.status, "error" in await response.json()) == (status, status != 200)
