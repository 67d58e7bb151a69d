"""The guards of timers and health checks."""

from . import Mutant

# fmt: off
MUTANTS = [
    Mutant("subtrees' names are kept apart", "_health/_answer",
           "unique_names(_results(", "dict(_results(", "core/test_nesting same_names"),
    Mutant("stale rule", "_health/_monitor", "if stale and", "if False and",
           "health/test_health stale"),
    Mutant("one probe at a time", "_health/_monitor",
           "if self._scope is None:\n            self._begin()\n        elif",
           "if True:\n            self._begin()\n        elif", "health/test_health share"),
    Mutant("single firer, by hand", "_services/_timers", "if self._live:", "if False:",
           "services/test_timers one_firer"),
    Mutant("single firer, running", "_services/_timers", "if self._live or self._by_hand:",
           "if False:",
           "services/test_timers one_firer"),
    Mutant("a released hold never fires", "_services/_timers",
           "if not self._overruled[key]:  # it may", "if True:  # it may",
           "services/test_timers just_before"),
]
# fmt: on
