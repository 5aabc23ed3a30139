"""The rules of rotation, in virtual time, with certificates that are only names."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.runtime.webhooks.rotation import Pair, Policy, Rotation

POLICY = Policy(authority=900, leaf=90, overlap=10, backdating=0)


class Names:
    def __init__(self):
        self.numbers = itertools.count()

    def authority(self, *, starts, expires):
        return Pair(f"<{next(self.numbers)}>", "", expires)

    def leaf(self, authority, host, *, starts, expires):
        return Pair(f"{host} {next(self.numbers)}", authority.certificate, expires)


def signer_of(state):
    return state.leaf.key


def settled(rotation, state, now, *, injected):
    while (new := rotation.advance(state, now, is_injected=injected == state.bundle)) != state:
        state = new
    return state


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=30))
def test_any_recent_bundle_trusts_any_recent_leaf(pattern):
    """Each step is a pause, and whether injection works then."""
    rotation, now = Rotation("host", Names(), POLICY), 0
    state = rotation.first(now)
    injected, history, signers = state.bundle, [], set()
    for pause, can_inject in itertools.cycle([*pattern, (1, True), (9, True), (9, True)]):
        # An API server or a replica may still have what was current up to an overlap ago.
        history.append((now + pause, injected, signer_of(state)))
        if (now := now + pause) > 2000:
            break
        assert state.leaf.expires > now
        state = settled(rotation, state, now, injected=injected)
        if can_inject:
            injected = state.bundle
            state = settled(rotation, state, now, injected=injected)
        history = [one for one in history if one[0] > now - POLICY.overlap]
        recent = [*history, (now, injected, signer_of(state))]
        assert all(signer in bundle for _, bundle, _ in recent for _, _, signer in recent)
        signers.add(signer_of(state))
    assert len(signers) >= 3


def test_a_successor_signs_nothing_until_it_is_injected():
    rotation = Rotation("host", Names(), POLICY)
    first = state = rotation.first(0)
    for now in range(600, 899):
        state = settled(rotation, state, now, injected=first.bundle)
    assert state.successor
    assert signer_of(state) == signer_of(first)


def test_an_operator_that_was_down_past_all_expiry_starts_afresh():
    rotation = Rotation("host", Names(), POLICY)
    first = rotation.first(0)
    state = settled(rotation, first, 5000, injected=first.bundle)
    assert state.leaf.expires > 5000
    assert state.bundle == signer_of(state) != signer_of(first)


def test_a_secret_copied_from_another_service_gets_a_leaf_for_this_one():
    names = Names()
    copied = Rotation("there", names, POLICY).first(0)
    state = settled(Rotation("here", names, POLICY), copied, 1, injected="")
    assert state.leaf.certificate.startswith("here ")
