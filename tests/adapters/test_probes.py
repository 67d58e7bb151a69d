import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import trio_lifecycle as tl
from trio_lifecycle.adapters import probe_app, probe_server
from trio_lifecycle.testing import fake

from .web import client


async def codes(http):
    return [(await http.get(path)).status_code for path in ("/livez", "/readyz", "/healthz")]


async def test_listed_first_it_answers_from_before_the_start_until_after_the_stop():
    seen = []

    async def prober(urls, task_status, stop_token):
        async with client(urls) as http:
            seen.append(await codes(http))
            task_status.started()
            seen.append(await codes(http))
            tl.current_controller().stop()
            await stop_token.wait()
            seen.append(await codes(http))

    probes = probe_server(host="127.0.0.1", port=0)
    report = await tl.lifecycle(probes, tl.Service(prober, needs={"urls": probes})).run()
    assert seen == [[200, 503, 503], [200, 200, 200], [200, 503, 503]]
    assert report.clean


@pytest.mark.parametrize("details", [False, True])
async def test_bodies_give_details_only_on_request(details):
    def leaky():
        raise OSError('password="hunter2"\n\udc80')

    probes = probe_server(host="127.0.0.1", port=0, details=details)
    app = tl.lifecycle(probes, checks=[tl.Check(leaky, name='"é"')])
    async with app, client(app.value(probes)) as http:
        response = await http.get("/readyz?verbose")
    detail = {"detail": 'OSError: password="hunter2"\n\udc80'} if details else {}
    assert response.json()["results"]['"é"'] == {"status": "error", **detail}
    assert (response.status_code, response.json()["state"]) == (503, "running")


async def test_methods_paths_and_headers():
    probes = probe_server(host="127.0.0.1", port=0)
    async with tl.lifecycle(probes) as app, client(app.value(probes)) as http:
        get, head = await http.get("/livez/"), await http.head("/livez")
        post, missing = await http.post("/livez"), await http.get("/")
        upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
        websocket = await http.get("/", headers=upgrade | {"sec-websocket-key": "A" * 22 + "=="})
    assert websocket.status_code == 403
    assert [r.status_code for r in (get, head, post, missing)] == [200, 200, 405, 404]
    assert (head.content, head.headers["content-length"]) == (b"", str(len(get.content)))
    assert post.headers["allow"] == "GET, HEAD"
    for response in get, head, post, missing:
        assert response.headers["cache-control"] == "no-store"
        assert response.headers["content-type"] == "application/json"


async def test_probe_app_can_be_mounted():
    async with tl.lifecycle(fake("a")) as app:
        transport = httpx.ASGITransport(Starlette(routes=[Mount("/ops", probe_app(app))]))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            response = await http.get("/ops/readyz")
    assert response.json() == {
        "healthy": True,
        "state": "running",
        "results": {"a": {"status": "ok"}},
    }
