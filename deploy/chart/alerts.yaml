# Prometheus loads this file as it is. The chart narrows each job selector to its own release.
# Every replica reports the same figures about the store, hence `max`.
# A slow Postgres leaves them out of some scrapes. `last_over_time` keeps that from restarting `for`.
# Only `critical` is meant to page.
groups:
  - name: followd
    rules:
      - alert: FollowdNoReplica
        expr: absent(followd_build_info{job="followd"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica of followd answers.
          runbook_url: docs/runbook.md#followdnoreplica

      - alert: FollowdDatabaseDown
        expr: max by (namespace, job) (followd_database_up{job="followd"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica can work with Postgres.
          runbook_url: docs/runbook.md#followddatabasedown

      - alert: FollowdReplicaNotReady
        expr: |
          followd_database_up{job="followd"} == 0
          and on (namespace, job) followd_database_up{job="followd"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready, although another replica is."
          runbook_url: docs/runbook.md#followdreplicanotready

      - alert: FollowdRestarting
        expr: max by (namespace, job) (changes(process_start_time_seconds{job="followd"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: A replica keeps restarting.
          runbook_url: docs/runbook.md#followdrestarting

      - alert: FollowdFiguresMissing
        expr: |
          sum by (namespace, job) (sum_over_time(followd_database_up{job="followd"}[10m])) > 0
          unless sum by (namespace, job) (sum_over_time(followd_database_up{job="followd"}[10m]))
            <= 2 * sum by (namespace, job) (count_over_time(followd_replicas{job="followd"}[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Most scrapes cannot read lag and failures, so their alerts may not fire.
          runbook_url: docs/runbook.md#followdfiguresmissing

      - alert: FollowdNoLeader
        expr: |
          max by (namespace, job, source) (followd_leader{job="followd"}) == 0
          and on (namespace, job) followd_database_up{job="followd"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica ingests {{ $labels.source }}.
          runbook_url: docs/runbook.md#followdnoleader

      - alert: FollowdSourceDown
        expr: |
          (
            max by (namespace, job, source) (followd_source_up{job="followd"}) == 0
            and on (namespace, job, source) followd_leader{job="followd"} == 1
            or 2 * sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd", state=~"stalled"}))
            > sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd"}))
          )
          unless on (namespace, job) max by (namespace, job) (followd_database_up{job="followd"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.source }} is unreachable, or refuses the token, for most installations."
          runbook_url: docs/runbook.md#followdsourcedown

      - alert: FollowdIngestLag
        expr: |
          max by (namespace, job, source) (last_over_time(followd_ingest_lag_seconds{job="followd", lane="live"}[2m])) > 60
          and on (namespace, job, source) followd_source_up{job="followd"} == 1
          unless on (namespace, job, source)
            2 * sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd", state=~"behind|stalled"}))
            <= sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd"}))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Live Events of {{ $labels.source }} wait {{ $value | humanizeDuration }} to be stored.
          runbook_url: docs/runbook.md#followdingestlag

      # The alerts that page leave out what affects no more than half of the installations.
      - alert: FollowdSomeInstallationsBehind
        expr: |
          (
            sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd", state=~"behind|stalled"})) > 0
            or max by (namespace, job, handler) (followd_handler_installations_behind{job="followd"}) > 0
          )
          and on (namespace, job) sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd"})) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Installations that are stalled or behind: {{ $value }}."
          runbook_url: docs/runbook.md#followdsomeinstallationsbehind

      - alert: FollowdInstallationListFaulty
        expr: max by (namespace, job, source) (followd_installation_list_problems{job="followd"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The list of installations cannot be read, or has entries that are not followed.
          runbook_url: docs/runbook.md#followdinstallationlistfaulty

      - alert: FollowdBackfillStalled
        expr: |
          max by (namespace, job, source) (followd_ingest_pending_events{job="followd", lane="backfill"}) > 0
          unless on (namespace, job, source) changes(followd_ingest_pending_events{job="followd", lane="backfill"}[10m]) > 0
          unless on (namespace, job, source) max by (namespace, job, source) (followd_source_up{job="followd"}) == 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The backfill of {{ $labels.source }} has stopped moving.
          runbook_url: docs/runbook.md#followdbackfillstalled

      - alert: FollowdLogSetAside
        expr: max by (namespace, job, source) (last_over_time(followd_logs_set_aside{job="followd"}[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Logs of {{ $labels.source }} that cannot go on: {{ $value }}."
          runbook_url: docs/runbook.md#followdlogsetaside

      - alert: FollowdEventsLost
        expr: time() - max by (namespace, job, source) (last_over_time(followd_last_loss_timestamp_seconds{job="followd"}[1h]) > 0) < 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.source }} dropped Events before followd had read them."
          runbook_url: docs/runbook.md#followdeventslost

      - alert: FollowdThrottled
        expr: sum by (namespace, job, source) (rate(followd_requests_total{job="followd", result="throttled"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} keeps answering 429."
          runbook_url: docs/runbook.md#followdthrottled

      - alert: FollowdRequestsFailing
        expr: |
          sum by (namespace, job, source) (rate(followd_requests_total{job="followd", result!~"ok|throttled"}[5m]))
          / sum by (namespace, job, source) (rate(followd_requests_total{job="followd"}[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.source }} fail."
          runbook_url: docs/runbook.md#followdrequestsfailing

      # One or two that a sweep has made up for need nobody. `increase` extrapolates, hence 2.5.
      - alert: FollowdMalformedNotices
        expr: |
          sum by (namespace, job, source) (increase(followd_malformed_notices_total{job="followd"}[30m])) > 0
          unless (
            sum by (namespace, job, source) (increase(followd_malformed_notices_total{job="followd"}[30m])) < 2.5
            and sum by (namespace, job, source) (increase(followd_sweeps_total{job="followd"}[30m])) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} sent notices that followd cannot read."
          runbook_url: docs/runbook.md#followdmalformednotices

      - alert: FollowdHandlerFailing
        expr: |
          max by (namespace, job, handler) (last_over_time(followd_handler_failing_logs{job="followd"}[2m])) > 0
          unless on (namespace, job, handler) (
            followd_handler_paused{job="followd"} == 1 or followd_handler_replicas{job="followd"} == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Logs in which {{ $labels.handler }} keeps failing: {{ $value }}."
          runbook_url: docs/runbook.md#followdhandlerfailing

      # In a first run, a replay or a pause, the handler is `held` and lag is to be expected.
      # Only a hold or a failure that lasts excuses it, since each brief one would restart `for`.
      - alert: FollowdHandlerLag
        expr: |
          max by (namespace, job, handler) (last_over_time(followd_handler_lag_seconds{job="followd", lane="live"}[2m])) > 60
          unless on (namespace, job, handler) (
            min_over_time(followd_handler_held{job="followd"}[2m]) == 1
            or min_over_time(followd_handler_failing_logs{job="followd"}[5m]) > 0
            or followd_handler_replicas{job="followd"} == 0)
          unless on (namespace, job, handler) (
            2 * followd_handler_installations_behind{job="followd"} <= on (namespace, job) group_left
              max by (namespace, job) (sum by (namespace, job, source) (max by (namespace, job, source, state) (followd_installations{job="followd"})))
            and on (namespace, job, handler) rate(followd_events_handled_total{job="followd"}[5m]) > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Live Events wait {{ $value | humanizeDuration }} for {{ $labels.handler }}.
          runbook_url: docs/runbook.md#followdhandlerlag

      - alert: FollowdHandlerBackfillStalled
        expr: |
          max by (namespace, job, handler) (followd_handler_pending_events{job="followd", lane="backfill"}) > 0
          unless on (namespace, job, handler) changes(followd_handler_pending_events{job="followd", lane="backfill"}[10m]) > 0
          unless on (namespace, job, handler) (
            followd_handler_failing_logs{job="followd"} > 0
            or followd_handler_replicas{job="followd"} == 0
            or followd_handler_paused{job="followd"} == 1)
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The backfill of {{ $labels.handler }} has stopped moving.
          runbook_url: docs/runbook.md#followdhandlerbackfillstalled

      - alert: FollowdHandlerNoReplica
        expr: |
          max by (namespace, job, handler) (followd_handler_replicas{job="followd"}) == 0
          unless on (namespace, job, handler) followd_handler_paused{job="followd"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No running replica has {{ $labels.handler }}.
          runbook_url: docs/runbook.md#followdhandlernoreplica

      - alert: FollowdHandlerPaused
        expr: max by (namespace, job, handler) (followd_handler_paused{job="followd"}) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.handler }} has been paused for hours."
          runbook_url: docs/runbook.md#followdhandlerpaused
