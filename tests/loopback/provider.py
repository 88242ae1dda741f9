"""The provider as a test sees it."""

import threading
import time
from collections import deque
from contextlib import ExitStack

from . import apis
from .answer import work_out
from .bill import Bill
from .exchange import Exchange
from .reply import Reply
from .request import Rejected, Request, parsed
from .server import Server

TIMEOUT = 60


class Provider:
    """Serves while its `with` block lasts. A fault in a reply function is raised at the end."""

    def __init__(self):
        self.reply = Reply()
        self.bill = Bill()
        self.requests = []
        self.peak_in_flight = 0
        self.rejects_stream_options = False
        self.rejects_unanswered_calls = True
        self._script = deque()
        self._changed = threading.Condition()
        self._in_flight = set()
        self._holding = False
        self._hold_after = None
        self._held = []
        self._faults = []

    def __enter__(self):
        self._server = Server(self._serve)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.openai_url = f"{self.url}/v1"
        return self

    def __exit__(self, *_):
        self._server.close()
        self.release()
        self.wait_idle()
        if self._faults:
            raise self._faults[0]

    def __str__(self):
        """The root URL, so that the model factories take a provider or its URL alike."""
        return self.url

    @property
    def in_flight(self):
        return len(self._in_flight)

    def cost(self, **rates):
        return self.bill.cost(**rates)

    def script(self, *replies):
        """Answer the next requests with these replies or functions, then with `reply` again."""
        self._script.extend(replies)

    def replay(self, body, content_type, *, input_tokens=0, output_tokens=0, **fields):
        """Answer every request with a recorded body, and bill the counts given here."""
        raw = (body.encode() if isinstance(body, str) else body, content_type)
        self.reply = Reply(
            raw=raw, input_tokens=input_tokens, output_tokens=output_tokens, **fields
        )

    def hold(self, *, after_chunks=None):
        """Hold replies before their first byte, or else streams after some chunks.

        The hold lasts until `release()`, or to the end of the block if used in `with`.
        """
        with self._changed:
            self._holding, self._hold_after = True, after_chunks
        block = ExitStack()
        block.callback(self.release)
        return block

    def release(self, count=None):
        """Let the oldest `count` held replies go, or all of them and stop holding."""
        if count is not None:
            self.wait_for_held(count)
        with self._changed:
            if count is None:
                self._holding = False
            for exchange in self._held[:count]:
                exchange.released.set()
            del self._held[:count]

    def wait_for_requests(self, count, timeout=TIMEOUT):
        """Wait until `count` requests have arrived since the start."""
        self._wait_for(count, self.requests, "requests arrived", timeout)

    def wait_for_held(self, count, timeout=TIMEOUT):
        self._wait_for(count, self._held, "replies are held", timeout)

    def wait_idle(self, timeout=TIMEOUT):
        """Wait until the bill is final. A reply whose client left skips its hold and delays."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while self._in_flight:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{self.in_flight} calls are still in flight")
                for exchange in self._in_flight:
                    if exchange.connection.client_left():
                        exchange.hurry()
                self._changed.wait_for(lambda: not self._in_flight, 0.01)

    def _wait_for(self, count, items, what, timeout):
        with self._changed:
            if not self._changed.wait_for(lambda: len(items) >= count, timeout):
                raise TimeoutError(f"Only {len(items)} of {count} {what}")

    def _serve(self, connection):
        if (received := connection.read()) is None:
            return
        path, headers, body = received
        if (api := apis.find(path)) is None:
            connection.send_whole(404, "text/plain", f"No API at {path}".encode())
            return
        exchange = Exchange(connection, checkpoint=self._checkpoint, finish=self._finish)
        try:
            request = Request(parsed(headers, body))
            request.api, request.path, request.size = api.NAME, path, len(body)
            request.headers = headers
            try:
                api.read(request)
                self._check(request)
            except Rejected:
                self.requests.append(request)
                raise
            reply = self._begin(exchange, request)
            answer = work_out(request, reply(request) if callable(reply) else reply)
            exchange.send(api, request, answer)
        except Rejected as rejection:
            exchange.reject(api, rejection.status, str(rejection))
        except Exception as fault:
            self._faults.append(fault)
            exchange.reject(api, 500, f"The loopback provider failed: {fault!r}")

    def _check(self, request):
        if self.rejects_stream_options and "stream_options" in request:
            raise Rejected(400, "Unrecognized request argument supplied: stream_options")
        if self.rejects_unanswered_calls and request.unanswered_calls:
            raise Rejected(400, f"Tool calls have no results: {request.unanswered_calls}")

    def _begin(self, exchange, request):
        with self._changed:
            self.requests.append(request)
            self._in_flight.add(exchange)
            self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
            self._changed.notify_all()
            return self._script.popleft() if self._script else self.reply

    def _checkpoint(self, exchange, chunks_sent):
        with self._changed:
            if not self._holding or self._hold_after != chunks_sent:
                return
            exchange.released.clear()
            self._held.append(exchange)
            self._changed.notify_all()
        exchange.released.wait()

    def _finish(self, exchange, billed):
        with self._changed:
            if billed is not None:
                self.bill.append(billed)
            self._in_flight.discard(exchange)
            if exchange in self._held:
                self._held.remove(exchange)
            self._changed.notify_all()
