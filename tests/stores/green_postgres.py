"""As under `gunicorn --preload`: the store is used, the process forks, and gevent patches it.

A charge waits for a lock that only another greenlet can release.
"""

import os
import sys

import psycopg

from executionkit_integrations import CostTracker


def main(url):
    tracker = CostTracker(store=url, store_timeout=20)
    tracker.charge(1)
    if worker := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))

    import gevent.monkey

    gevent.monkey.patch_all()
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK executionkit_totals")
        charge = gevent.spawn(tracker.charge, 2)
        while not blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").rowcount:
            gevent.sleep(0.01)
        assert not charge.ready()
    charge.get()


if __name__ == "__main__":
    main(sys.argv[1])
