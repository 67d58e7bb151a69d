"""The master of `trio-lifecycle serve`. It is a program like any other, built on adapters."""
