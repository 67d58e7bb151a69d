"""The program that the tests serve. Files in its working directory hold it or make it fail.

Each release is a copy of this file, with its settings beside it.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

# The link may be switched at any time, but the interpreter has resolved it once for this path.
RELEASE = Path(sys.path[0])
SETTINGS = json.loads((RELEASE / "settings.json").read_text())
NUMBER = os.environ["TRIO_LIFECYCLE_WORKER"]
WHO = f"{RELEASE.name} {NUMBER} {os.getpid()}"
POLL = 0.05  # seconds between looks for files; many workers wait at once


def say(event, detail="-"):
    # One write, so that another worker cannot split the line.
    os.write(1, f"{event} {WHO} {detail}\n".encode())


def is_marked(what, point):
    return any(os.path.exists(f"{what}-{RELEASE.name}-{n}-{point}") for n in (NUMBER, "all"))


def fail_if_marked(point):
    if is_marked("fail", point):
        raise RuntimeError(f"{RELEASE.name} is broken at {point}")


def take(path):
    """Remove a file, and say whether this worker was the one that did."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def block_the_loop():
    while True:
        time.sleep(0.01)


def main():
    os.chdir(os.environ["SITE"])
    say("import")
    while is_marked("hold", "import"):
        time.sleep(0.01)
    fail_if_marked("import")

    import trio

    import trio_lifecycle as tl
    from trio_lifecycle import adapters

    async def reach(point):
        say(point)
        while is_marked("hold", point):  # noqa: ASYNC110
            await trio.sleep(POLL)
        fail_if_marked(point)

    async def answer(stream):
        async for _ in stream:
            await stream.send_all(f"{WHO}\n".encode())

    async def app(scope, receive, send):
        if scope["type"] == "http" and scope["path"] == "/events":
            headers = [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": WHO.encode(), "more_body": True})
            while (await receive())["type"] != "http.disconnect":
                pass
        elif scope["type"] == "http":
            headers = [(b"content-length", b"%d" % len(WHO))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": WHO.encode()})

    async def store(task_status, stop_token):
        task_status.started()
        await stop_token.wait()
        say("closed")

    async def tell_ports(**servers):
        for name, (first, *_) in servers.items():
            where = first if isinstance(first, str) else f":{first.socket.getsockname()[1]}"
            say(f"port-{name}", where.rpartition(":")[2].strip("/"))

    async def gate(task_status, stop_token, **servers):
        await tell_ports(**servers)
        await reach("start")
        task_status.started()
        await stop_token.wait()
        say("in-service-at-turn", tl.current_service().in_service)
        await reach("drain")

    async def work(stop_token):
        say("running", ",".join(sys.argv[1:]) or "-")
        while not stop_token.cancelled:
            if take("block"):
                say("blocked")
                block_the_loop()
            if take("sicken"):
                say("sick")
                sickness.append(True)
            if take("swell"):
                say("swollen")
                ballast.append(b"x" * 200 * 2**20)
            if take("crash") or is_marked("fail", "work"):
                say("crashed")
                raise RuntimeError("a crash")
            jobs = sorted(os.listdir("queue"))
            for job in jobs[:1]:
                if take(f"queue/{job}"):
                    await trio.sleep(0.01)
                    say("job", job)
            with stop_token.scope():
                await trio.sleep(0.01 if jobs else POLL)

    async def lead(task_status, stop_token):
        with stop_token.scope():
            await reach("lead")
        task_status.started()
        say("leading")
        await stop_token.wait()
        await reach("has-led")
        if is_marked("lose", "has-led"):
            stop_token.note_cut_short("an item is gone")

    async def chore():
        await reach("chore")

    async def flicker():
        await tl.current_service().until_in_service()
        if take(f"flicker-{RELEASE.name}"):
            raise RuntimeError("a flicker")
        await trio.sleep_forever()

    async def reload_soon(task_status, stop_token):
        task_status.started()
        await reach("reload")
        await tl.current_controller().reload()
        say("reloaded")
        await stop_token.wait()

    extras = []
    if SETTINGS.get("timers"):
        extras.append(tl.periodic(lambda: say("tick"), every=3600, name="tick"))
        lock = adapters.file_lock(f"{RELEASE.name}.lock")
        extras.append(adapters.leader(lock, tl.Service(lead)))
    reloadable = SETTINGS.get("reloads", False)
    sickness, ballast = [], []
    if "led" in SETTINGS:
        server = adapters.tcp_server(answer, host="127.0.0.1", port=0, name="led")
        announce = tl.job(partial(tell_ports, led=tl.need(server)))
        led = server, announce, tl.job(chore), tl.Service(lead)
        extras.append(adapters.leader(adapters.file_lock("shared.lock"), *led))
        extras.append(tl.periodic(lambda: say("beat"), every=POLL, name="beat"))
    if SETTINGS.get("flickers"):
        extras.append(tl.Service(flicker, restart=tl.Restart(backoff=tl.Backoff(0))))
    servers = {
        name: adapters.tcp_server(
            answer, host="127.0.0.1", port=port, name=name, reloadable=reloadable
        )
        for name, port in SETTINGS.get("tcp", {"tcp": 0}).items()
    }
    if SETTINGS.get("probes"):
        servers = {"probes": adapters.probe_server(host="127.0.0.1", port=0), **servers}
    if SETTINGS.get("web"):
        import hypercorn

        config = hypercorn.Config()
        config.bind = SETTINGS["web"]
        config.accesslog = SETTINGS.get("accesslog")
        config.max_requests = SETTINGS.get("max_requests")
        is_main = config.max_requests is not None
        servers["web"] = adapters.asgi_server(app, config=config, main=is_main)
    tl.run(
        adapters.systemd(),
        adapters.control_socket(SETTINGS.get("control", "control.sock")),
        tl.Service(store),
        *extras,
        *servers.values(),
        tl.Service(gate, needs=servers),
        tl.Service(work),
        *([tl.Service(reload_soon)] if reloadable else []),
        checks=[
            tl.Check(lambda: not sickness, name="well", liveness=True),
            tl.Check(lambda: not is_marked("fail", "check"), name="able"),
        ],
        shutdown_timeout=SETTINGS.get("budget", 120),
    )


if __name__ == "__main__":
    main()
