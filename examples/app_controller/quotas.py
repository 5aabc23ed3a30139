"""Keeps the scheduler's quotas in step with the cluster's TenantQuotas."""

import reconcilekit as rk

from .resources import QuotaSpec, TenantQuota


def follow_quotas(
    client: rk.Client, tenants: rk.Fairness, *, default_workers: int
) -> rk.Informer[TenantQuota]:
    """An informer, not a reconciler: every replica needs every quota, in any mode and shard."""

    def update(change: rk.Change[TenantQuota]) -> None:
        quota = _quota(new.spec, default_workers) if (new := change.new) else None
        tenants.update(quotas={change.key.name: quota})

    informer = rk.Informer(client, TenantQuota)
    informer.subscribe(update)
    return informer


def _quota(spec: QuotaSpec, default_workers: int) -> rk.Quota:
    return rk.Quota(
        weight=spec.weight,
        max_workers=spec.max_workers or default_workers,
        rate=spec.passes_per_minute / 60 if spec.passes_per_minute else None,
        burst=spec.burst,
    )
