"""Our log records, as the real structlog renders those of the standard library."""

import io
import json
import logging

import structlog

import trio_lifecycle as tl
from trio_lifecycle.testing import fake


async def test_extra_adder_keeps_our_messages_and_adds_our_fields(autojump_clock, caplog):
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.ExtraAdder()],
            processor=structlog.processors.JSONRenderer(),
        )
    )
    caplog.set_level(logging.INFO, "trio_lifecycle")
    logger = logging.getLogger("trio_lifecycle")
    logger.addHandler(handler)
    try:
        async with tl.lifecycle(fake("db")):
            pass
    finally:
        logger.removeHandler(handler)
    lines = [json.loads(line) for line in output.getvalue().splitlines()]
    assert [line["event"] for line in lines] == caplog.messages
    [running] = (line for line in lines if line["event"].startswith("'db' is running"))
    assert (running["service"], running["lifecycle_event"]) == ("db", "running")
