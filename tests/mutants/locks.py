"""The guards of leaders and locks."""

from . import Mutant

# fmt: off
MUTANTS = [
    Mutant("the lock outlasts abandoned work", "adapters/_campaign",
           "await subtree.wait_unwound()", "pass",
           "adapters/test_leader abandoned_work"),
    Mutant("only the services' end releases the lock", "adapters/_campaign",
           "shield=True):\n            try:", "):\n            try:",
           "adapters/test_leader abandoned_work"),
    Mutant("a new leader looks for a trigger once more", "adapters/_campaign",
           "if self._is_over:\n                tenant", "if False:\n                tenant",
           "adapters/test_leader overtakes"),
]
# fmt: on
