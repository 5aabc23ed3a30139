"""The fault proxy, with what only the library's own tests need.

It logs requests, chooses them with `where=` (a function of the Request), and forges watch bytes.
"""

import json
import math

from reconcilekit.testing import FaultProxy
from reconcilekit.testing.proxy.faults import Answer, Fault, matching


def _matching(where=None, **match):
    wanted = matching(**match)
    return lambda request: wanted(request) and (where is None or where(request))


def _narrowed(fault, where):
    if where is not None:
        wanted = fault._wanted
        fault._wanted = lambda request: wanted(request) and where(request)
    return fault


class SpyProxy(FaultProxy):
    def __init__(self, plane):
        super().__init__(plane)
        self.requests = []

    def _note(self, request):
        self.requests.append(request)

    def seen(self, **match):
        """The logged requests that match."""
        return list(filter(_matching(**match), self.requests))

    def open_watches(self, **match):
        """The requests of the watches that the server has accepted and not yet ended."""
        return [watch.request for watch in self._relay.open_watches(_matching(**match))]

    def config(self, **user):
        """The parsed kubeconfig. `user` adds to or replaces the administrator's token."""
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"] |= user
        return config

    def answer(self, status, *, cause=None, where=None, **options):
        fault = super().answer(status, **options)
        if cause:
            self._relay.answers[fault] = Answer(status=status, cause=cause)
        return _narrowed(fault, where)

    def stall(self, *, where=None, **options):
        return _narrowed(super().stall(**options), where)

    def silence_watches_where(self, where):
        for watch in self._relay.open_watches(where):
            watch.silence()

    def hold_reply(self, *, times=None, **match):
        """Lets requests land, and holds their replies. A hit means that one has landed."""
        return self._relay.held_replies.add(Fault(_matching(**match), times), math.inf)

    def end_watches(self, *, status=None, cause=None, last_bytes=b"", **match):
        """Ends open watches cleanly: after `last_bytes`, and an ERROR event if given `status`."""
        if status:
            last_bytes += Answer(status=status, cause=cause).as_watch_event()
        for watch in self._relay.open_watches(_matching(**match)):
            watch.end(last_bytes)
