import pytest

pytest.register_assert_rewrite(
    "tests.model.rules",
    "tests.model.changes.rules",
    "tests.model.changes.feature_rules",
    "tests.model.work.rules",
)
