"""Both ends of the link between the master of `trio-lifecycle serve` and its workers.

`_worker` is a worker's end, and `_master` is the master. `_environment` is how a worker finds the
link, and `_link` carries the messages. `_commands` has the one table of commands, which the command
line, the control socket and the link all go by.
"""
