"""The sending of one answer: its pauses, its faults, and the moment when it is billed."""

import json
import threading


class Exchange:
    def __init__(self, connection, *, checkpoint, finish):
        self.connection = connection
        self.released = threading.Event()
        self._hurried = threading.Event()
        self._checkpoint = checkpoint
        self._finish = finish

    def hurry(self):
        """End this exchange's hold and delays, because nobody is waiting for it."""
        self._hurried.set()
        self.released.set()

    def send(self, api, request, answer):
        reply = answer.reply
        self._checkpoint(self, None)
        self._hurried.wait(reply.delay)
        self.connection.reply_headers = reply.headers
        if reply.status:
            self.reject(api, reply.status, "The test asked for this error.", reply.error)
        elif request.stream and not reply.raw:
            self._stream(api, request, answer)
        elif reply.fails_after == 0:
            self.reject(api, 200, "Overloaded", reply.error or api.error(529, "Overloaded"))
        else:
            whole = reply.raw or api.whole(request, answer)
            body, content_type = whole if isinstance(whole, tuple) else _as_json(whole)
            self._finish(self, answer.billed)
            self.connection.send_whole(200, content_type, body, drop=reply.drop)

    def reject(self, api, status, message, error=None):
        body, content_type = _as_json(error or api.error(status, message))
        self._finish(self, None)
        self.connection.send_whole(status, content_type, body)

    def _stream(self, api, request, answer):
        reply, sent = answer.reply, 0
        frames = api.stream(request, answer)
        self.connection.start_stream(api.STREAM_TYPE)
        for frame in frames:
            is_tail = sent == answer.chunks
            if frame.is_chunk or is_tail:
                self._checkpoint(self, sent)
                self._hurried.wait(reply.chunk_delay)
                if self.connection.client_left() or (reply.drop and sent >= answer.chunks // 2):
                    self._finish(self, answer.billed_after(sent))
                    return
                if reply.fails_after == sent:
                    self._finish(self, answer.billed_after(sent) if sent else None)
                    self.connection.send_part(api.stream_error(request, answer).data)
                    self.connection.end_stream()
                    return
            if is_tail:
                self._finish(self, answer.billed)
                self.connection.send_part(b"".join(rest.data for rest in (frame, *frames)))
                self.connection.end_stream()
                return
            self.connection.send_part(frame.data)
            sent += frame.is_chunk


def _as_json(value):
    return json.dumps(value).encode(), "application/json"
