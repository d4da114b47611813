# Prometheus rules. Every target of a run needs the label `run`, which the chart's ServiceMonitor adds.
groups:
  - name: rollcage
    rules:
      - alert: RollcageServerDown
        expr: |
          max by (run) (last_over_time(rollcage_run_complete[1h])) == 0
          unless on (run) rollcage_run_complete
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No rollout server of this unfinished run answers.
      - alert: RollcageStoreDown
        expr: min by (run) (rollcage_store_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The rollout server cannot read its queue. Check Redis.
      - alert: RollcageStalled
        expr: |
          max by (run) (rollcage_weights_step) == max by (run) (rollcage_weights_step offset 30m)
          and max by (run) (rollcage_run_complete) == 0
        labels: { severity: critical }
        annotations:
          summary: No step for 30 minutes. `rollcage status` says what the run waits for.
      - alert: RollcageNoWorkers
        expr: max by (run) (rollcage_workers) == 0 and max by (run) (rollcage_run_complete) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: No inference worker has joined the run.
      - alert: RollcageNoHosts
        expr: max by (run) (rollcage_hosts) == 0 and max by (run) (rollcage_tickets_open) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Rollouts wait, and there is no environment host.
      - alert: RollcagePoolMissing
        expr: max by (run, pool) (rollcage_pool_workers) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: An environment needs this frozen model, and no worker has joined under that name.
      - alert: RollcageHostFailing
        expr: max by (run, environment) (rollcage_environment_failing_hosts) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A host cannot load this environment. `rollcage status` names the host and the error.
      - alert: RollcageEnvironmentStuck
        expr: max by (run, environment) (rollcage_environment_stuck) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: An error, or a reward, agent or judge that does not answer, holds up this environment. `rollcage status` says which.
      - alert: RollcageRolloutsFailing
        expr: |
          sum by (run, environment) (rate(rollcage_host_rollouts_total{outcome="failed"}[10m]))
          / sum by (run, environment) (rate(rollcage_host_rollouts_total[10m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of this environment's rollouts fail. The trainer's log says why.
      - alert: RollcageNoSignal
        expr: max by (run) (rollcage_trainer_metric{name="train/flat_share"}) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: In nine groups of ten all replies score the same, so they teach nothing.
      - alert: RollcageGradientsNotFinite
        expr: max by (run) (rollcage_trainer_metric{name="train/skipped_not_finite"}) > 0
        labels: { severity: warning }
        annotations:
          summary: An update was skipped, since its gradient was not finite.
      - alert: RollcageWorkerFull
        expr: max by (run) (rollcage_worker_requests_in_flight) >= 1024
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A worker refuses requests. Add workers, or lower the hosts' --groups-per-worker.
      - alert: RollcageRequestsRefused
        expr: sum by (run) (rate(rollcage_refused_requests_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Requests keep arriving with a missing or wrong token.
