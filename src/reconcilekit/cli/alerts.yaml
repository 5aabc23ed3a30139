# Each rule is tied to a reconcilekit_ series, so a Go operator in the same Prometheus fires none.
# `top` and `why` reach a replica through `kubectl port-forward POD 8080`.
groups:
  - name: reconcilekit
    rules:
      - alert: ReconcilekitChangeWaits
        # A tenant that waits at a quota is doing what the quota is for.
        expr: |
          max without (group, lane) (
            reconcilekit_group_wait_seconds{lane="change"} > 60
            unless ignoring (lane) reconcilekit_group_throttled_objects > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A change has waited {{ $value | humanizeDuration }} for a worker.
          description: >-
            Run `reconcilekit top` against {{ $labels.instance }} to see which tenants and passes
            fill the workers of {{ $labels.controller }}. Add workers, or give that tenant a quota.

      - alert: ReconcilekitObjectsFailing
        expr: reconcilekit_failing_objects > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.controller }} has had failing objects for 30 minutes, now {{ $value }}."
          description: >-
            Run `reconcilekit top` against {{ $labels.instance }} for their names and errors, then
            `reconcilekit why KIND/NAME -n NAMESPACE` for one object's last passes and next try.

      - alert: ReconcilekitTaskFailing
        # Twice the longest wait between two tries.
        expr: increase(reconcilekit_task_errors_total[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The task {{ $labels.task }} keeps failing.
          description: >-
            Run `kubectl logs POD | grep "a task failed"` for {{ $labels.instance }} to see its
            error and its next try.

      - alert: ReconcilekitPassStuck
        # Twice the default timeout.
        expr: |
          workqueue_longest_running_processor_seconds > 600
          and ignoring (name) reconcilekit_failing_objects
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A pass of {{ $labels.controller }} has run for {{ $value | humanizeDuration }}.
          description: >-
            Run `reconcilekit top` against {{ $labels.instance }} to see its object. A timeout
            cannot end a call in `ctx.run_blocking` or a shielded scope, so give that its own limit.

      - alert: ReconcilekitEventLoopBlocked
        # The share of the time by which the loop's timer was late.
        expr: rate(reconcilekit_event_loop_lag_seconds_sum[5m]) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The event loop is held up {{ $value | humanizePercentage }} of the time.
          description: >-
            Run `kubectl logs POD | grep "blocking the event loop"` for {{ $labels.instance }}, and
            move the line that it names into `ctx.run_blocking`. If there is none, the CPU is full:
            raise its limit, or shard.

      - alert: ReconcilekitWatchDown
        expr: reconcilekit_watches{state="down"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Changes to {{ $labels.kind }} objects are not being seen.
          description: >-
            Run `kubectl logs POD` for {{ $labels.instance }} to see why the watch fails. Look for
            a missing permission, a deleted CRD or an API server that is out of reach.

      - alert: ReconcilekitClusterDown
        # One alert for a member, however many replicas see it and whichever holds it.
        expr: max by (namespace, job, name) (reconcilekit_cluster_unavailable{state="down"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The cluster {{ $labels.name }} is down, and its work waits.
          description: >-
            Run `reconcilekit clusters` against the replicas of {{ $labels.job }} for its error.
            Look for a server that is out of reach, expired credentials, or a missing permission
            or CRD.

      - alert: ReconcilekitClusterRefused
        expr: |
          max by (namespace, job, name) (reconcilekit_cluster_unavailable{state=~"refused|duplicate"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A Secret for the cluster {{ $labels.name }} is broken, unsafe or a duplicate.
          description: >-
            Run `reconcilekit clusters` against any replica of {{ $labels.job }} to see which Secret
            it is, and what to change in it.

      - alert: ReconcilekitLeaseStale
        expr: reconcilekit_lease_fresh == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A replica of {{ $labels.name }} cannot reach its Lease, so it does no work.
          description: >-
            Run `kubectl logs POD` for {{ $labels.instance }} to see the API server's answer, and
            check that the replica may still read and write Leases.

      - alert: ReconcilekitWorkUnowned
        # Only a replica that is in touch knows who holds the slots.
        expr: |
          max by (namespace, job, name) (reconcilekit_slots_unowned and reconcilekit_lease_fresh == 1) > 0
          or
          max by (namespace, job, name) (reconcilekit_lease_fresh and reconcilekit_slots_held) == 0
          or
          max by (namespace, job, name) (leader_election_master_status and reconcilekit_lease_fresh) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Some or all objects of {{ $labels.job }} are served by no replica.
          description: >-
            For a shard group, run `reconcilekit shards {{ $labels.name }} -n LEASE_NAMESPACE`. For
            an election, run `kubectl get lease {{ $labels.name }} -n LEASE_NAMESPACE`.

      - alert: ReconcilekitReplicaDown
        expr: |
          up == 0
          and on (namespace, job) count_over_time(reconcilekit_event_loop_lag_seconds_count[1d])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A replica of {{ $labels.job }} does not answer scrapes.
          description: >-
            Run `kubectl logs POD` for {{ $labels.instance }}, with `--previous` if it restarts. A
            blocked event loop cannot answer either, and the log then names the line.
