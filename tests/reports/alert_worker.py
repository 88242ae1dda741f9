"""Runs in other processes. It imports no framework, so that they start quickly."""

from executionkit_integrations import CostTracker


def charge_and_count_alerts(url):
    tracker, fired = CostTracker(name="t", max_cost=100, store=url), []
    tracker.alert(0.05, fired.append)
    for _ in range(10):
        tracker.charge(1)
    return len(fired)
