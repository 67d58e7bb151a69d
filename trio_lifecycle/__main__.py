"""`python -m trio_lifecycle` is the `trio-lifecycle` command."""

from ._command._cli import main

main()
