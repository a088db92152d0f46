groups:
  - name: rollserve
    rules:
      - alert: RollserveDown
        expr: absent(up{job="JOB"} == 1)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: The service does not answer. Run rollserve kube status.}
      - alert: RollserveNoReplica
        expr: rollserve_ready_replicas{job="JOB"} == 0 and rollserve_open_samples{job="JOB"} > 0
        for: 20m
        labels: {severity: critical}
        annotations: {summary: Rollouts are waiting and no replica is ready.}
      - alert: RollserveShortOfReplicas
        expr: rollserve_ready_replicas{job="JOB"} < rollserve_wanted_replicas{job="JOB"}
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Replicas that are wanted do not start.}
      - alert: RollserveRolloutsFailing
        expr: increase(rollserve_rollouts_total{job="JOB", outcome=~"internal|unavailable"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Rollouts fail as {{ $labels.outcome }}."}
      - alert: RollserveOverloaded
        expr: rate(rollserve_rollouts_total{job="JOB", outcome="overloaded"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Rollouts are refused with 429.}
      - alert: RollservePushesFailing
        expr: increase(rollserve_pushes_total{job="JOB", outcome="failed"}[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: The store does not take pushes. It may be full.}
      - alert: RollserveLosingReplicas
        expr: rate(rollserve_continuations_total{job="JOB", cause=~"lost|restart"}[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Replicas keep being lost under rollouts.}
      - alert: RollserveReplicaBehind
        expr: rollserve_version_lag{job="JOB"} > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The replica {{ $labels.replica }} does not load new versions."}
      - alert: RollserveLongPause
        expr: rollserve_paused{job="JOB"} == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: The fleet has been paused for half an hour.}
      - alert: RollserveKeysFileDamaged
        expr: rollserve_keys_file_damaged{job="JOB"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: A file of keys has a fault. rollserve status names it.}
