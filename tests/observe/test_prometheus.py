import pytest
from prometheus_client import CollectorRegistry

import trio_lifecycle as tl
from trio_lifecycle.prometheus import LifecycleCollector
from trio_lifecycle.testing import fake


def collector(**options):
    return LifecycleCollector(tl.lifecycle(fake("a")), **options)


def test_it_describes_what_it_collects_with_no_samples():
    described, collected = list(collector().describe()), list(collector().collect())
    assert [(m.name, m.type) for m in described] == [(m.name, m.type) for m in collected]
    assert not any(metric.samples for metric in described)


def test_a_plain_registry_can_filter_it():
    registry = CollectorRegistry()
    registry.register(collector())
    (metric,) = registry.restricted_registry(["trio_lifecycle_service_restarts_total"]).collect()
    assert [sample.labels for sample in metric.samples] == [{"service": "a"}]


def test_a_second_one_needs_a_prefix_of_its_own():
    registry = CollectorRegistry()
    registry.register(collector())
    registry.register(collector(prefix="other"))
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(collector())


async def test_it_reports_times_and_checks(autojump_clock):
    check = tl.Check(lambda: True, name="c")
    registry = CollectorRegistry()
    async with tl.lifecycle(fake("a", start_time=1, stop_time=2), checks=[check]) as app:
        registry.register(LifecycleCollector(app, prefix="x"))
        await app.health()
        passing = registry.get_sample_value("x_check_status", {"check": "c", "status": "ok"})
    assert passing == registry.get_sample_value("x_service_start_seconds", {"service": "a"}) == 1
    assert registry.get_sample_value("x_service_stop_seconds", {"service": "a"}) == 2
