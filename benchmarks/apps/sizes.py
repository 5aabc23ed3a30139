"""How large a run is."""

import attrs


@attrs.frozen(kw_only=True)
class Size:
    """The parameters of the App benchmark at one size."""

    apps: int
    namespaces: int
    changed: int
    """The Apps of the busy tenant, which changes them all. The other tenants share the rest."""
    probes: int
    """In each phase."""
    probes_a_second: float
    lease_duration: int
    timeout: float
    """For the set-up, and again for each contender."""


SIZES = {
    "tiny": Size(
        apps=60,
        namespaces=4,
        changed=45,
        probes=2,
        probes_a_second=20,
        lease_duration=3,
        timeout=120,
    ),
    "full": Size(
        apps=10_000,
        namespaces=200,
        changed=1000,
        probes=100,
        probes_a_second=5,
        lease_duration=15,
        timeout=1800,
    ),
}
