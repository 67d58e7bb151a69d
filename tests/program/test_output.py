"""The account reaches stderr whatever became of logging, and a reader that has gone is harmless."""

import os
import signal
import subprocess

import pytest

from .scripts import run, script, together

LOGGING = {
    "untouched": "pass",
    "basicConfig": "logging.basicConfig()",
    "a high level": "logging.basicConfig(level='CRITICAL')",
    "disable": "logging.disable()",
    "dictConfig": "logging.config.dictConfig({'version': 1})",
    "a file": "logging.basicConfig(filename='log', level='INFO')",
    "stdout": "logging.basicConfig(stream=sys.stdout)",
    "a null handler": "logging.getLogger('trio_lifecycle').addHandler(logging.NullHandler())",
}

UNCLEAN = """
    import logging.config
    async def failing():
        raise ValueError("boom")
    async def stubborn(stop_token):
        await trio.sleep_forever()
    async def leave():
        tl.current_controller().stop()
"""


def reports(err):
    return err.count("shutdown took")


@pytest.mark.parametrize("before", [True, False], ids=["before run", "in a service"])
@together("how", LOGGING)
def test_a_failure_is_reported_on_stderr_once(how, before):
    main = f"""
        async def later():
            {"pass" if before else LOGGING[how]}
        {LOGGING[how] if before else ""}
        tl.run(tl.job(later), tl.Service(failing))
    """
    status, _, err = run(UNCLEAN, main)
    assert (status, reports(err), err.count("Traceback")) == (1, 1, 1), err
    assert "ValueError: boom" in err


@together("how", ["disable", "a file"])
def test_work_that_was_cut_short_is_reported_on_stderr_once(how):
    main = "tl.run(tl.Service(stubborn, stop_timeout=0.01), tl.job(leave))"
    status, _, err = run(UNCLEAN, LOGGING[how], main)
    assert (status, reports(err)) == (1, 1), err
    assert "stubborn" in err


@together("how", ["disable", "a file"])
def test_a_clean_exit_says_nothing_where_logging_would_not(how):
    assert run(UNCLEAN, LOGGING[how], "tl.run(tl.job(leave))") == (0, "", "")


def test_a_log_file_gets_the_report_too():
    with script(UNCLEAN, LOGGING["a file"], "tl.run(tl.Service(failing))") as program:
        program.finish()
        assert reports((program.folder / "log").read_text()) == 1


def test_hypercorns_logconfig_dict_does_not_hide_the_report():
    main = """
        import hypercorn
        from trio_lifecycle.adapters import asgi_server
        async def application(scope, receive, send):
            pass
        config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", logconfig_dict={"version": 1})
        server = asgi_server(application, config)
        tl.run(server, tl.Service(stubborn, stop_timeout=0.01), tl.job(leave))
    """
    status, _, err = run(UNCLEAN, main)
    assert (status, reports(err)) == (1, 1), err
    assert "stubborn" in err


def without_reader(streams, *parts, number=signal.SIGINT):
    """Stop a program just after its readers have gone, and return its status and what it did."""
    with script(NOTE, *parts, **dict.fromkeys(streams, subprocess.PIPE)) as program:
        program.wait_until((program.folder / "notes").exists)
        for name in streams:
            getattr(program.process, name).close()
        program.send(number)
        status, _, err = program.finish()
        return status, (program.folder / "notes").read_text().split(), err


NOTE = """
    def note(word):
        with open("notes", "a") as file:
            print(word, file=file)
    async def begin():
        await trio.sleep(0.01)
        note("running")
    ready = tl.job(begin)
"""

TALKATIVE = """
    def talk(word):
        for stream in sys.stdout, sys.stderr:
            print(word, file=stream, flush=True)
            print(word * 10_000, file=stream)
            stream.buffer.write(b"bytes")
            stream.writelines([word])
        logging.getLogger("program").warning(word)
        note(word)
    async def service(stop_token):
        await stop_token.wait()
        talk("service")
"""


@together("streams", [["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_a_reader_that_has_gone_leaves_a_quiet_program_its_status(streams):
    got = without_reader(streams, "print('still in the buffer')", "tl.run(ready)")
    assert got[:2] == (0, ["running"]), got[2]


@together("streams", [["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_services_may_print_to_a_reader_that_has_gone(streams):
    got = without_reader(streams, TALKATIVE, "tl.run(tl.Service(service), ready)")
    assert got[:2] == (0, ["running", "service"]), got[2][-2000:]


@together(
    "late",
    [
        "atexit.register(talk, 'late')",
        "threading.Thread(target=lambda: (threading.main_thread().join(), talk('late'))).start()",
    ],
)
def test_the_exit_may_print_to_a_reader_that_has_gone(late):
    got = without_reader(["stdout", "stderr"], TALKATIVE, late, "tl.run(ready)")
    assert got[:2] == (0, ["running", "late"])


def test_a_handler_that_was_set_up_earlier_may_log_to_a_reader_that_has_gone():
    setup = "logging.basicConfig(level='INFO', stream=sys.stdout)"
    got = without_reader(["stdout", "stderr"], setup, "tl.run(ready)")
    assert got[:2] == (0, ["running"])


@together(("how", "status"), [("1 / 0", 1), ("sys.exit(3)", 3)])
def test_a_reader_that_has_gone_leaves_a_failure_its_status(how, status):
    main = f"""
        async def failing(stop_token):
            await stop_token.wait()
            {how}
        tl.run(tl.Service(service), tl.Service(failing), ready)
    """
    got = without_reader(["stdout", "stderr"], TALKATIVE, main)
    assert got[:2] == (status, ["running", "service"])


def test_a_terminal_that_is_closed_stops_the_program_in_order():
    ours, theirs = os.openpty()
    main = "tl.run(tl.Service(service), ready)"
    with script(NOTE, TALKATIVE, main, stdout=theirs, stderr=theirs) as program:
        os.close(theirs)
        program.wait_until((program.folder / "notes").exists)
        os.close(ours)
        program.send(signal.SIGHUP)
        assert program.finish()[0] == 0
        assert (program.folder / "notes").read_text().split() == ["running", "service"]


def test_a_caller_that_catches_the_exit_has_its_own_streams_back():
    status, out, err = run("""
        with contextlib.suppress(SystemExit):
            tl.run(tl.job(trio.lowlevel.checkpoint, main=True))
        say(sys.stdout is sys.__stdout__, sys.stderr is sys.__stderr__)
    """)
    assert (status, out) == (0, "True True\n"), err
