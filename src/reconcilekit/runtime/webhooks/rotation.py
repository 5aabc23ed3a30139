"""Decides when certificates are replaced. It does no I/O, and is given the time.

An authority is replaced in three steps, each an overlap apart: its successor joins the bundle,
then signs the leaf, and last the old one leaves the bundle. So whichever bundle an API server has,
it trusts whichever leaf a replica has, as long as neither lags by more than the overlap.
"""

from typing import Protocol

import msgspec
from msgspec.structs import replace

_DAY = 86_400.0


class Pair(msgspec.Struct, frozen=True):
    """A certificate and its key, as PEM. Times are seconds since the epoch."""

    certificate: str
    key: str
    expires: float

    def __repr__(self) -> str:
        return f"Pair(expires={self.expires})"


class State(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """All that the replicas share."""

    host: str
    authority: Pair
    leaf: Pair
    successor: Pair | None = None
    trusted_since: float | None = None
    """When every bundle was seen to hold the successor."""
    retired: str = ""
    """The certificate of the authority before, which stays in the bundle for an overlap."""
    retired_at: float = 0

    @property
    def bundle(self) -> str:
        successor = self.successor.certificate if self.successor else ""
        return self.retired + self.authority.certificate + successor


class Issuer(Protocol):
    """Makes keys and certificates."""

    def authority(self, *, starts: float, expires: float) -> Pair: ...

    def leaf(self, authority: Pair, host: str, *, starts: float, expires: float) -> Pair: ...


class Policy(msgspec.Struct, frozen=True):
    """Lengths of time, in seconds. A certificate is renewed with a third of its life left."""

    authority: float = 3650 * _DAY
    leaf: float = 365 * _DAY
    overlap: float = 3600.0
    backdating: float = _DAY
    """For API servers whose clocks are behind."""


class Rotation:
    """The rules, for the certificates of one host."""

    def __init__(self, host: str, issuer: Issuer, policy: Policy) -> None:
        self._host = host
        self._issuer = issuer
        self._policy = policy

    def first(self, now: float) -> State:
        authority = self._authority(now)
        return State(self._host, authority, self._leaf(authority, now))

    def after_loss(self, remembered: State, now: float) -> State:
        """Somebody emptied the Secret. If that was to be rid of its keys, this still does it."""
        return replace(remembered, successor=self._authority(now), trusted_since=None)

    def advance(self, state: State, now: float, *, is_injected: bool) -> State:
        """Takes one step, if one is due. `is_injected`: whether all hold `state.bundle`."""
        policy = self._policy
        if now >= state.authority.expires:  # Nothing works, so there is nothing to overlap with.
            return self.first(now)
        is_old = state.leaf.expires - now <= policy.leaf / 3
        if state.host != self._host or (is_old and state.leaf.expires < state.authority.expires):
            return replace(state, host=self._host, leaf=self._leaf(state.authority, now))
        if state.retired:
            is_over = now >= state.retired_at + policy.overlap
            return replace(state, retired="", retired_at=0) if is_over else state
        if state.successor is None:
            is_due = state.authority.expires - now <= policy.authority / 3
            return replace(state, successor=self._authority(now)) if is_due else state
        if not is_injected:
            return replace(state, trusted_since=None)
        if state.trusted_since is None:
            return replace(state, trusted_since=now)
        if now < state.trusted_since + policy.overlap:
            return state
        leaf, retired = self._leaf(state.successor, now), state.authority.certificate
        return State(self._host, state.successor, leaf, retired=retired, retired_at=now)

    def _authority(self, now: float) -> Pair:
        policy = self._policy
        return self._issuer.authority(
            starts=now - policy.backdating, expires=now + policy.authority
        )

    def _leaf(self, authority: Pair, now: float) -> Pair:
        expires = min(now + self._policy.leaf, authority.expires)
        return self._issuer.leaf(
            authority, self._host, starts=now - self._policy.backdating, expires=expires
        )
