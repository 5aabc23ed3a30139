"""Chooses the Package that an App follows."""

import reconcilekit as rk

from .problems import Problem
from .resources import AppStatus, Package, PackageReference, Prereleases
from .versions import Version, parse_range, parse_version

by_ref_name = rk.Index(Package, by=lambda package: package.spec.ref_name)


def choose_package(wanted: PackageReference, status: AppStatus, cache: rk.Cache) -> Package:
    """The highest version that matches."""
    selection = wanted.version_selection
    in_range = parse_range(selection.constraints)

    def matches(version: Version) -> bool:
        return in_range(version) and _is_mature(version, selection.prereleases)

    offered = {parse_version(p.spec.version): p for p in cache.find(by_ref_name, wanted.ref_name)}
    best = max(filter(matches, offered), default=None)
    if best is None:
        newest = ", ".join(offered[version].spec.version for version in sorted(offered)[-10:])
        raise Problem(
            "NoMatchingPackage",
            f"No version of {wanted.ref_name} matches {selection.constraints!r}. On offer: "
            f"{newest or 'none'}. Change packageRef, or ask the administrator for the Package.",
        )
    # A withdrawn Package must not silently downgrade everybody who follows it.
    current = status.version if status.ref_name == wanted.ref_name else None
    if current and matches(deployed := parse_version(current)) and deployed > best:
        raise Problem(
            "NoMatchingPackage",
            f"Version {current} is deployed, but no longer on offer. To go back to "
            f"{offered[best].spec.version}, name that in the constraints.",
        )
    spec = offered[best].spec
    if any(True for part in (*spec.fetch, spec.helm_template) if part for _ in part.references()):
        # They would be read from the tenant's namespace, and could be sent to the Package's host.
        raise Problem(
            "InvalidPackage",
            f"The Package {offered[best].metadata.name} refers to a ConfigMap or Secret, which "
            "Packages may not. Ask its author to remove secretRef and pathsFrom.",
        )
    return offered[best]


def _is_mature(version: Version, allowed: Prereleases | None) -> bool:
    if version.is_release or allowed is None:
        return version.is_release
    words = {word for _, _, word in version.prerelease}
    return not allowed.identifiers or not words.isdisjoint(allowed.identifiers)
