"""The error for something that cannot be had now."""


class Unavailable(RuntimeError):
    """A service has no value at the moment, or a shutdown has refused or overtaken a change."""
