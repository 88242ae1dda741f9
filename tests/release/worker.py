"""The released package's process: it runs each program that it is sent, and answers.

The frameworks take seconds to import. So this process imports them once, and forks a worker for
each test. A request of None ends that worker as a kill would.
"""

import os
import pickle
import sys
import traceback
from pathlib import Path

import langchain_openai  # noqa: F401

import executionkit_integrations
from tests.release import programs  # noqa: F401

KILLED = 9


def main():
    assert Path(executionkit_integrations.__file__).is_relative_to(Path.cwd())
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # Whatever a program prints must not mix with the answers.
    while True:
        if os.fork() == 0:
            serve(requests, answers)
        _, status = os.wait()
        if os.waitstatus_to_exitcode(status) != KILLED:
            return
        pickle.dump((None, None), answers)
        answers.flush()


def serve(requests, answers):
    while requests.peek(1):
        request = pickle.load(requests)
        if request is None:
            os._exit(KILLED)
        program, arguments = request
        try:
            answer = pickle.dumps((program(*arguments), None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        answers.write(answer)
        answers.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
