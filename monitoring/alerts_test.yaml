# For `promtool test rules`. tests/test_monitoring.py replays the same cases in one Prometheus,
# so each has a `job` of its own.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A healthy operator, with a backlog, a tenant at its quota and short faults
    interval: 1m
    input_series:
      - series: up{job="healthy", instance="a"}
        values: 1+0x9 0 0 1+0x28
      - series: reconcilekit_group_wait_seconds{job="healthy", instance="a", controller="web", group="acme", lane="change"}
        values: 2+0x40
      - series: reconcilekit_group_wait_seconds{job="healthy", instance="a", controller="web", group="acme", lane="background"}
        values: 900+0x40
      - series: reconcilekit_group_throttled_objects{job="healthy", instance="a", controller="web", group="acme"}
        values: 0+0x40
      - series: reconcilekit_group_wait_seconds{job="healthy", instance="a", controller="web", group="trial", lane="change"}
        values: 900+0x40
      - series: reconcilekit_group_throttled_objects{job="healthy", instance="a", controller="web", group="trial"}
        values: 50+0x40
      - series: reconcilekit_failing_objects{job="healthy", instance="a", controller="web"}
        values: 3+0x20 0+0x19
      - series: workqueue_longest_running_processor_seconds{job="healthy", instance="a", controller="web", name="web"}
        values: 290+0x40
      - series: reconcilekit_event_loop_lag_seconds_sum{job="healthy", instance="a"}
        values: 0+1x40
      - series: reconcilekit_event_loop_lag_seconds_count{job="healthy", instance="a"}
        values: 0+240x40
      - series: reconcilekit_watches{job="healthy", instance="a", kind="Web", state="up"}
        values: 1+0x40
      - series: reconcilekit_watches{job="healthy", instance="a", kind="Web", state="down"}
        values: 0+0x9 1 1 0+0x28
      - series: reconcilekit_lease_fresh{job="healthy", instance="a", name="web"}
        values: 1+0x40
      - series: reconcilekit_slots_held{job="healthy", instance="a", name="web"}
        values: 1024+0x40
      - series: reconcilekit_slots_unowned{job="healthy", instance="a", name="web"}
        values: 0+0x9 512 512 0+0x28
      - series: reconcilekit_lease_fresh{job="healthy", instance="a", name="elected"}
        values: 1+0x40
      - series: leader_election_master_status{job="healthy", instance="a", name="elected"}
        values: 1+0x40
      - series: reconcilekit_lease_fresh{job="healthy", instance="b", name="elected"}
        values: 1+0x40
      - series: leader_election_master_status{job="healthy", instance="b", name="elected"}
        values: 0+0x40
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: A Go operator in trouble
    interval: 1m
    input_series:
      - series: up{job="go", instance="a"}
        values: 0+0x10
      - series: workqueue_longest_running_processor_seconds{job="go", instance="a", controller="web", name="web"}
        values: 900+0x10
      - series: leader_election_master_status{job="go", instance="a", name="web"}
        values: 0+0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []

  - name: A change waits though no quota holds it
    interval: 1m
    input_series:
      - series: reconcilekit_group_wait_seconds{job="waits", instance="a", controller="web", group="acme", lane="change"}
        values: 90+60x10
      - series: reconcilekit_group_throttled_objects{job="waits", instance="a", controller="web", group="acme"}
        values: 0+0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitChangeWaits"}', value: 1}

  - name: Objects keep failing
    interval: 1m
    input_series:
      - series: reconcilekit_failing_objects{job="failing", instance="a", controller="web"}
        values: 2+0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 29m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ReconcilekitObjectsFailing"}', value: 1}

  - name: A pass outlives its timeout
    interval: 1m
    input_series:
      - series: workqueue_longest_running_processor_seconds{job="stuck", instance="a", controller="web", name="web"}
        values: 0+60x15
      - series: reconcilekit_failing_objects{job="stuck", instance="a", controller="web"}
        values: 0+0x15
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ReconcilekitPassStuck"}', value: 1}

  - name: The loop is blocked for 45 seconds a minute
    interval: 1m
    input_series:
      - series: reconcilekit_event_loop_lag_seconds_sum{job="blocked", instance="a"}
        values: 0+45x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ReconcilekitEventLoopBlocked"}', value: 1}

  - name: A watch stays down
    interval: 1m
    input_series:
      - series: reconcilekit_watches{job="blind", instance="a", kind="Web", state="down"}
        values: 1+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitWatchDown"}', value: 1}

  - name: One replica is cut off, and the other has taken its slots
    interval: 1m
    input_series:
      - series: reconcilekit_lease_fresh{job="cut-off", instance="a", name="web"}
        values: 0+0x10
      - series: reconcilekit_slots_held{job="cut-off", instance="a", name="web"}
        values: 0+0x10
      - series: reconcilekit_slots_unowned{job="cut-off", instance="a", name="web"}
        values: 1024+0x10
      - series: reconcilekit_lease_fresh{job="cut-off", instance="b", name="web"}
        values: 1+0x10
      - series: reconcilekit_slots_held{job="cut-off", instance="b", name="web"}
        values: 1024+0x10
      - series: reconcilekit_slots_unowned{job="cut-off", instance="b", name="web"}
        values: 0+0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ReconcilekitLeaseStale"}', value: 1}

  - name: The only replica is cut off, and last saw every slot held
    interval: 1m
    input_series:
      - series: reconcilekit_lease_fresh{job="alone", instance="a", name="web"}
        values: 0+0x5
      - series: reconcilekit_slots_held{job="alone", instance="a", name="web"}
        values: 0+0x5
      - series: reconcilekit_slots_unowned{job="alone", instance="a", name="web"}
        values: 0+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitLeaseStale"}', value: 1}
          - {labels: '{alertname="ReconcilekitWorkUnowned"}', value: 1}

  - name: Slots stay without a holder
    interval: 1m
    input_series:
      - series: reconcilekit_lease_fresh{job="unowned", instance="a", name="web"}
        values: 1+0x5
      - series: reconcilekit_slots_held{job="unowned", instance="a", name="web"}
        values: 512+0x5
      - series: reconcilekit_slots_unowned{job="unowned", instance="a", name="web"}
        values: 512+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitWorkUnowned"}', value: 1}

  - name: Nobody leads
    interval: 1m
    input_series:
      - series: reconcilekit_lease_fresh{job="leaderless", instance="a", name="web"}
        values: 1+0x5
      - series: leader_election_master_status{job="leaderless", instance="a", name="web"}
        values: 0+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitWorkUnowned"}', value: 1}

  - name: One task keeps failing, and another failed once
    interval: 1m
    input_series:
      - series: reconcilekit_task_errors_total{job="tasks", instance="a", task="sweep"}
        values: 0+1x30
      - series: reconcilekit_task_errors_total{job="tasks", instance="a", task="report"}
        values: 0 0 1+0x28
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ReconcilekitTaskFailing"}', value: 1}

  - name: A replica stops answering
    interval: 1m
    input_series:
      - series: up{job="down", instance="a"}
        values: 1 1 0+0x18
      - series: reconcilekit_event_loop_lag_seconds_count{job="down", instance="a"}
        values: 0 240
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ReconcilekitReplicaDown"}', value: 1}

  - name: A cluster is down for two replicas, and then for one
    interval: 1m
    input_series:
      - series: reconcilekit_cluster_unavailable{job="outage", instance="a", name="eu-1", state="down"}
        values: 1+0x2
      - series: reconcilekit_cluster_unavailable{job="outage", instance="b", name="eu-1", state="down"}
        values: 1+0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitClusterDown"}', value: 1}

  - name: Every replica refuses a cluster
    interval: 1m
    input_series:
      - series: reconcilekit_cluster_unavailable{job="refusal", instance="a", name="eu-1", state="refused"}
        values: 1+0x5
      - series: reconcilekit_cluster_unavailable{job="refusal", instance="b", name="eu-1", state="refused"}
        values: 1+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitClusterRefused"}', value: 1}

  - name: Two Secrets name one cluster
    interval: 1m
    input_series:
      - series: reconcilekit_cluster_unavailable{job="twice", instance="a", name="eu-1", state="duplicate"}
        values: 1+0x5
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ReconcilekitClusterRefused"}', value: 1}
