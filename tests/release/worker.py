"""The released package's process: it runs each program that it is sent, and answers."""

import pickle
import sys
import traceback
from pathlib import Path

import executionkit_integrations


def main():
    assert Path(executionkit_integrations.__file__).is_relative_to(Path.cwd())
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # Whatever a program prints must not mix with the answers.
    while requests.peek(1):
        program, arguments = pickle.load(requests)
        try:
            answer = pickle.dumps((program(*arguments), None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    main()
