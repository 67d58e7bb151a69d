"""The master of `trio-lifecycle serve`. It is a program like any other, built on adapters.

`_main` ties it to its process. `_master` takes the commands, and has one `_worker_set` for each
release in use. A set has a `_child` for each worker, and `_phases` has the states of both.
"""
