# Example alert rules for scheduler-worker. List this file under `rule_files` in prometheus.yml,
# and scrape each worker's `[prometheus] listen` address in a job named scheduler-worker.
groups:
  - name: scheduler-worker
    rules:
      - alert: SchedulerDown
        expr: absent(up{job="scheduler-worker"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler worker can be scraped, so probably no instance can be placed.

      - alert: SchedulerWorkerDown
        expr: up{job="scheduler-worker"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Start it, before another fails too."

      - alert: SchedulerBridgeDown
        expr: min(scheduler_worker_bridge_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Nova bridge is heard, so hosts are going stale. Start scheduler-nova-bridge.

      - alert: SchedulerCellSilent
        expr: max by (cell) (scheduler_worker_cell_silent) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The bridge cannot read cell {{ $labels.cell }}. Check that cell's database.

      - alert: SchedulerWorkerUnhealthy
        expr: scheduler_worker_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy. Its /healthz says why."

      - alert: SchedulerHasNoHosts
        expr: scheduler_worker_hosts{state="up"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} knows of no host that is up. Check the agents or the bridge."

      - alert: SchedulerHostsDown
        expr: max(scheduler_worker_hosts{state="down"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nova says that a host is down. Run scheduler-manage host list --state down, and see plan evacuate.

      - alert: SchedulerHostsStale
        expr: >-
          sum without (state) (scheduler_worker_hosts{state="stale"})
          / sum without (state) (scheduler_worker_hosts) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the hosts are silent. Run scheduler-manage host list --state stale.

      - alert: SchedulerCallsFailing
        expr: sum(rate(scheduler_worker_decisions_total{result=~"unavailable|error"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests fail without a decision. The workers' logs say why.

      - alert: SchedulerRefusingOften
        expr: >-
          sum by (step) (rate(scheduler_worker_refusals_total[15m]))
          / scalar(sum(rate(scheduler_worker_decisions_total[15m]))) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} refuses over a fifth of all requests. Run scheduler-manage explain."

      - alert: SchedulerHoldShort
        expr: max(scheduler_worker_hold_slots{state="short"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A hold has lost room, and no host has any for it. Run scheduler-manage hold list.

      - alert: SchedulerFailoverReserveShort
        expr: max(scheduler_worker_failover_short_instances) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A failure would leave {{ $value }} instances without room. Run scheduler-manage plan repair.

      - alert: SchedulerFailoverSizesUnknown
        expr: max(scheduler_worker_failover_unprotected_instances{reason="unknown"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No room is kept for {{ $value }} instances whose size is not known. Run scheduler-manage survive.

      - alert: SchedulerFailoverKeyMissing
        expr: max(scheduler_worker_failover_nodes_without_key) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes lack the key of [failover] scope, so each counts as failing alone."

      # The room that is left, over how fast it has shrunk in the last week. Each worker's slope
      # counts by how long that worker has run, so one that has just started adds no false alarm.
      - alert: SchedulerRoomRunningOut
        expr: >-
          min by (flavor, zone) (scheduler_worker_room_instances)
          / (
            -86400
            * sum by (flavor, zone) (
              deriv(scheduler_worker_room_instances[7d])
              * count_over_time(scheduler_worker_room_instances[7d])
            )
            / sum by (flavor, zone) (count_over_time(scheduler_worker_room_instances[7d]))
            > 0
          ) < 14
          and on (flavor, zone) scheduler_worker_room_instances offset 1d
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            Room for {{ $labels.flavor }} in {{ $labels.zone }} runs out in
            {{ $value | printf "%.0f" }} days. Try scheduler-manage capacity --add-hosts.

      - alert: SchedulerRoomNotCounted
        expr: max(scheduler_worker_room_count_failing) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: A worker cannot count the room of [capacity] flavors_file. Its log says why.

      - alert: SchedulerLoadSourceFailing
        expr: max(scheduler_worker_load_source_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A bridge gets no load from Prometheus, or wrong figures. Run scheduler-manage status.

      - alert: SchedulerLoadUnknown
        expr: min(scheduler_worker_load_hosts{state="unknown"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The load of {{ $value }} hosts is not known. Run scheduler-manage host list.

      - alert: SchedulerHostsHot
        expr: max(scheduler_worker_load_hosts{state="hot"}) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts are hot. Run scheduler-manage plan relieve."

      - alert: SchedulerSlow
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(scheduler_worker_decision_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One decision in a hundred takes over a second. Check the ledger and Placement.

      - alert: SchedulerLedgerContended
        expr: sum(rate(scheduler_worker_conflicts_total[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers keep retrying their turns. With Galera, send them all to one node.
