"""Programs that the benchmarks run as child processes. Each prints one line once it is up."""

import signal
import sys
import time
from functools import partial

import trio


async def hello(scope, receive, send):
    if scope["type"] == "lifespan":
        for _ in range(2):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    headers = [(b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok"})


def config():
    from hypercorn import Config

    return Config.from_mapping(
        bind="127.0.0.1:0", errorlog=None, keep_alive_max_requests=10**9, keep_alive_timeout=600
    )


def bare_hypercorn():
    from hypercorn.trio import serve

    async def main():
        async with trio.open_nursery() as nursery:
            print((await nursery.start(partial(serve, hello, config())))[0], flush=True)

    trio.run(main)


def our_asgi_server():
    import trio_lifecycle as tl
    from trio_lifecycle.adapters import asgi_server

    async def announce(urls):
        print(urls[0], flush=True)

    server = asgi_server(hello, config())
    tl.run(server, tl.job(announce, needs={"urls": server}))


def our_timed_stop():
    import trio_lifecycle as tl
    from trio_lifecycle.adapters import asgi_server

    async def main():
        server = asgi_server(hello, config())
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            async with tl.lifecycle(server, shutdown_timeout=60) as app:
                print(app.value(server)[0], flush=True)
                await anext(signals)
                began = time.process_time()
        print(app.report.clean, app.report.duration, time.process_time() - began, flush=True)

    trio.run(main)


def bare_signal_handler():
    async def main():
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            print("up", flush=True)
            await anext(signals)

    trio.run(main)


def our_idle_app():
    import trio_lifecycle as tl

    async def idle():
        print("up", flush=True)
        await trio.sleep_forever()

    tl.run(tl.Service(idle))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
