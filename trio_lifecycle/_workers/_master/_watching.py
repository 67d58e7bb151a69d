"""Deploying whenever a source file is saved."""

import os
from collections.abc import Callable
from contextlib import aclosing, suppress
from importlib.util import cache_from_source

import watchfiles

from ..._base._errors import describe
from ..._base._text import one_line
from ._release import Release
from ._settings import logger


async def watch(release: Release, deploy: Callable[[], None]) -> None:
    folders = dict.fromkeys([release.cwd, release.folder])
    logger.info("watches the Python files in %s", one_line(" and ".join(folders)))
    saves = watchfiles.awatch(
        *folders, watch_filter=watchfiles.PythonFilter(), ignore_permission_denied=True
    )
    try:
        async with aclosing(saves):
            async for changes in saves:
                paths = sorted({path for _, path in changes})
                for path in paths:
                    # Python takes a file of the same size and second for the one that it compiled.
                    with suppress(OSError):
                        os.unlink(cache_from_source(path))
                logger.info("%s has changed", one_line(paths[0]))
                deploy()
    except* (OSError, RuntimeError) as errors:
        logger.error("cannot watch for changes any more: %s", one_line(describe(errors)))
