"""A forked child behaves as it would under plain `trio.run`."""

import os
import signal
import socket
import sys

import pytest

from .scripts import is_gone, linux_only, run, script, stop, together

METHODS = ["fork", "forkserver", "spawn"]

OWNERS = {
    "run": """
        def own(*services):
            tl.run(*services, shutdown_timeout=60)
    """,
    "lifecycle": """
        def own(*services):
            app = tl.lifecycle(*services, shutdown_timeout=60, signals=True)
            sys.exit(0 if trio.run(app.run).clean else 1)
    """,
}

# Each kind has one busy worker and one that is idle.
WORKERS = """
    from concurrent.futures import ProcessPoolExecutor

    async def processes(stop_token):
        both = [context.Process(target=busy), context.Process(target=time.sleep, args=[600])]
        for each in both:
            each.start()
        say("started")
        await stop_token.wait()
        for each in both:
            each.terminate()
            each.join()
        say("ended", *(each.exitcode for each in both))

    async def pool(stop_token):
        with context.Pool(2) as workers:
            workers.apply_async(busy)
            assert workers.apply(abs, [-1]) == 1
            say("started")
            await stop_token.wait()
        say("ended")

    async def executor(stop_token):
        with ProcessPoolExecutor(2, context) as workers:
            task = workers.submit(busy)
            assert workers.submit(abs, -1).result() == 1
            say("started")
            await stop_token.wait()
            for each in multiprocessing.active_children():
                each.terminate()
            error = task.exception()
        say("ended", type(error).__name__)
"""

ENDINGS = {"processes": ["-15", "-15"], "pool": [], "executor": ["BrokenProcessPool"]}


@pytest.mark.parametrize("kind", ENDINGS)
@together(("owner", "method"), [*(("run", method) for method in METHODS), ("lifecycle", "fork")])
def test_workers_can_be_terminated_at_a_stop(owner, method, kind):
    main = f"""
        context = multiprocessing.get_context({method!r})
        own(tl.Service({kind}))
    """
    with script(OWNERS[owner], WORKERS, main) as program:
        program.expect("started")
        program.expect("busy")
        program.send(signal.SIGTERM)
        status, _, err = program.finish()
        assert status == 0, err
        assert program.expect("ended") == ENDINGS[kind]
    assert "Traceback" not in err


@linux_only
@together("method", METHODS)
def test_workers_that_a_kill_has_orphaned_still_obey_sigterm(method):
    main = f"""
        context = multiprocessing.get_context({method!r})
        async def count():
            await until("count")
            say("workers", *(each.pid for each in multiprocessing.active_children()))
        tl.run(*map(tl.Service, [processes, pool, executor]), tl.job(count))
    """
    with script(WORKERS, main) as program:
        program.expect("started", 3)
        program.expect("busy", 3)
        program.allow("count")
        pids = [int(pid) for pid in program.expect("workers")]
        assert len(pids) == 6
        program.send(signal.SIGKILL)
        program.finish()
        os.killpg(program.process.pid, signal.SIGTERM)
        program.wait_until(lambda: all(map(is_gone, pids)))


@together(
    ("owner", "method", "times"),
    [("run", "fork", 30), ("lifecycle", "fork", 30), ("run", "forkserver", 3), ("run", "spawn", 3)],
)
def test_terminate_straight_after_start_ends_the_child_and_not_us(owner, method, times):
    main = f"""
        async def parent():
            codes = set()
            for _ in range({times}):
                child = multiprocessing.get_context({method!r}).Process(target=signal.pause)
                child.start()
                child.terminate()
                child.join()
                codes.add(child.exitcode)
                await trio.sleep(0)
            await trio.sleep(0.05)
            say(*codes)
        own(tl.Service(parent, main=True))
    """
    status, out, err = run(OWNERS[owner], main)
    assert (status, out) == (0, "-15\n"), err
    assert "SIGTERM" not in err


@pytest.mark.parametrize("owner", OWNERS)
@together("when", ["running", "running, from a thread", "stopping"])
def test_a_child_has_the_signal_state_from_before_we_began(owner, when):
    main = f"""
        def mine(number, frame):
            pass
        signal.signal(signal.SIGINT, mine)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

        def mask():
            return signal.pthread_sigmask(signal.SIG_BLOCK, [])
        def state():
            numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM
            return [*map(signal.getsignal, numbers), mask(), signal.getitimer(signal.ITIMER_REAL)]
        before = state()

        def fork():
            if not (pid := os.fork()):
                say("child", state() == before or state(), signal.set_wakeup_fd(-1))
                os._exit(0)
            os.waitpid(pid, 0)
            say("parent", mask() == {{signal.SIGUSR2}})

        async def parent(stop_token):
            if {when == "stopping"}:
                signal.raise_signal(signal.SIGTERM)
                await stop_token.wait()
            if {"thread" in when}:
                await trio.to_thread.run_sync(fork)
            else:
                fork()
            if {when != "stopping"}:
                signal.raise_signal(signal.SIGTERM)
                await stop_token.wait()
        own(tl.Service(parent))
    """
    status, out, err = run(OWNERS[owner], main)
    assert (status, out) == (0, "child True -1\nparent True\n"), err


def test_a_child_keeps_a_handler_that_the_program_set_after_ours():
    status, out, err = run("""
        async def parent():
            signal.signal(signal.SIGTERM, lambda *_: say("mine"))
            if not (pid := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            say(os.waitpid(pid, 0)[1])
        tl.run(tl.Service(parent, main=True))
    """)
    assert (status, out) == (0, "mine\n0\n"), err


def test_a_child_forked_during_the_shutdown_may_outlive_the_budget():
    with script("""
        async def parent(stop_token):
            await stop_token.wait()
            if not os.fork():
                wait_for("parent gone")
                time.sleep(1.7)
                say("alive")
                os._exit(0)
            time.sleep(600)
        tl.run(tl.Service(parent), running, shutdown_timeout=1)
    """) as program:
        program.expect("running")
        program.send(signal.SIGTERM)
        status, _, err = program.finish()
        # The fork must not have cost the parent its own hard exit.
        assert status == 1, err
        program.allow("parent gone")
        program.expect("alive")


def test_a_fork_during_the_shutdown_leaves_us_the_hard_exit_that_needs_no_gil():
    status, _, err = stop("""
        async def culprit(stop_token):
            await stop_token.wait()
            if not os.fork():
                os._exit(0)
            hold_the_gil()
        tl.run(tl.Service(culprit), running, shutdown_timeout=0.5)
    """)
    assert status == 1
    assert "in culprit" in err


def test_a_worker_forked_during_the_shutdown_exits_with_its_own_status():
    status, out, err = stop("""
        def with_multiprocessing():
            child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(7))
            child.start()
            child.join()
            say(child.exitcode)
        async def parent(stop_token):
            await stop_token.wait()
            with_multiprocessing()
        tl.run(tl.Service(parent), running, shutdown_timeout=60)
    """)
    assert (status, out) == (0, "running\n7\n"), err


def test_a_child_forked_during_the_shutdown_can_leave_through_the_whole_interpreter():
    with script("""
        async def parent(stop_token):
            await stop_token.wait()
            if not (pid := os.fork()):
                atexit.register(say, "atexit")
                sys.exit(7)
            say("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        tl.run(tl.Service(parent), running, shutdown_timeout=60)
    """) as program:
        program.expect("running")
        program.send(signal.SIGTERM)
        # The parent's end is not checked: the child has unwound a Trio loop whose descriptors
        # they share, and that hangs a plain `trio.run` too.
        assert program.expect("status") == ["7"]
        program.expect("atexit")


def test_a_child_forked_after_a_caught_exit_is_not_hard_exited():
    status, out, err = run("""
        with contextlib.suppress(SystemExit):
            tl.run(tl.job(trio.lowlevel.checkpoint, main=True), shutdown_timeout=0.1)
        if not (pid := os.fork()):
            atexit.register(time.sleep, 1.3)
            sys.exit(7)
        say(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """)
    assert (status, out) == (0, "7\n"), err


def test_a_child_can_run_a_program_of_its_own():
    status, out, err = run("""
        def inner():
            async def leave():
                signal.raise_signal(signal.SIGTERM)
            tl.run(orderly, tl.job(leave))
        def fork():
            child = multiprocessing.get_context("fork").Process(target=inner)
            child.start()
            child.join()
            say(child.exitcode)
        async def parent():
            await trio.to_thread.run_sync(fork)
        tl.run(tl.Service(parent, main=True))
    """)
    assert (status, out) == (0, "orderly\n0\n"), err


SERVERS = {
    "tcp": """
        from trio_lifecycle.adapters import tcp_server
        server = tcp_server(lambda stream: stream.send_all(b"HTTP"), host="127.0.0.1", port=0)
        def port_of(listeners):
            return listeners[0].socket.getsockname()[1]
    """,
    "asgi": """
        import hypercorn
        from trio_lifecycle.adapters import asgi_server
        async def application(scope, receive, send):
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": 204})
                await send({"type": "http.response.body"})
        server = asgi_server(application, hypercorn.Config.from_mapping(bind="127.0.0.1:0"))
        def port_of(urls):
            return urls[0].rpartition(":")[2]
    """,
}


@together(
    ("kind", "owner", "number"),
    [
        ("tcp", "run", signal.SIGTERM),
        ("tcp", "lifecycle", signal.SIGKILL),
        ("asgi", "run", signal.SIGKILL),
    ],
)
def test_a_child_does_not_keep_a_servers_port(kind, owner, number):
    main = """
        async def parent(value):
            port = port_of(value)
            if not os.fork():
                say("port", port)
                wait_for("checked")
                say("alive")
                os._exit(0)
        own(server, tl.job(parent, needs={"value": server}))
    """
    with script(OWNERS[owner], SERVERS[kind], main) as program:
        address = "127.0.0.1", int(*program.expect("port"))
        with socket.create_connection(address, timeout=20) as client:
            if kind == "asgi":
                client.sendall(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
            assert client.recv(100).startswith(b"HTTP")
        program.send(number)
        program.finish()
        socket.create_server(address).close()
        program.allow("checked")
        program.expect("alive")


@linux_only
@pytest.mark.skipif(sys.version_info < (3, 12), reason="older Pythons never warn of a fork")
@together("when", ["running", "stopping"])
def test_a_fork_is_warned_of_for_the_programs_threads_and_never_for_ours(when):
    status, out, err = run(f"""
        import warnings
        warnings.simplefilter("always")
        warned = []
        warnings.showwarning = lambda message, *_: warned.append(message)

        def forks(times):
            warned.clear()
            for _ in range(times):
                os.waitpid(os.fork() or os._exit(0), 0)
            say(len(warned))

        async def parent(stop_token):
            if {when == "stopping"}:
                signal.raise_signal(signal.SIGTERM)
                await stop_token.wait()
            forks(20)
            # A thread that `threading` knows nothing of, as native code would start.
            libc = ctypes.CDLL(None)
            libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
            forks(2)
            tl.current_controller().stop()
            await stop_token.wait()
        tl.run(tl.Service(parent), shutdown_timeout=60)
    """)
    assert (status, out) == (0, "0\n2\n"), err
