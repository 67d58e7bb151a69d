"""The `trio-lifecycle` command: a client of the control socket, and the master of workers."""
