# promtool test rules deploy/alerts.test.yaml
# Each check lists every alert that fires at that time, so one that should be quiet fails it too.
rule_files: [chart/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy leader and its standby are quiet
    interval: 1m
    input_series:
      - &alive {series: 'followd_build_info{job="followd", instance="a"}', values: 1+0x300}
      - &ready {series: 'followd_database_up{job="followd", instance="a"}', values: 1+0x60}
      - &figures {series: 'followd_replicas{job="followd", instance="a"}', values: 2+0x60}
      - &leads {series: 'followd_leader{job="followd", instance="a", source="wamp"}', values: 1+0x60}
      - &connected {series: 'followd_source_up{job="followd", instance="a", source="wamp"}', values: 1+0x60}
      - {series: 'followd_database_up{job="followd", instance="b"}', values: 1+0x60}
      - {series: 'followd_leader{job="followd", instance="b", source="wamp"}', values: 0+0x60}
      - {series: 'followd_source_up{job="followd", instance="b", source="wamp"}', values: 0+0x60}
      - {series: 'followd_last_loss_timestamp_seconds{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - {series: 'followd_handler_replicas{job="followd", instance="a", handler="billing"}', values: 2+0x60}
      - {series: 'followd_handler_paused{job="followd", instance="a", handler="billing"}', values: 0+0x60}
      - {series: 'followd_handler_failing_logs{job="followd", instance="a", handler="billing"}', values: 0+0x60}
      - {series: 'followd_handler_lag_seconds{job="followd", instance="a", handler="billing", lane="live"}', values: 1+0x60}
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="ok"}', values: 0+600x60}
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="unavailable"}', values: 0+6x60}
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="throttled"}', values: 0 0 1+0x60}
    promql_expr_test:
      - {eval_time: 20m, expr: &firing 'count by (alertname, severity, source, handler) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 60m, expr: *firing, exp_samples: []}

  - name: a first run is quiet, however far behind
    interval: 1m
    input_series:
      - *alive
      - *connected
      - {series: 'followd_ingest_lag_seconds{job="followd", instance="a", source="wamp", lane="backfill"}', values: 0+60x60}
      - {series: 'followd_ingest_pending_events{job="followd", instance="a", source="wamp", lane="backfill"}', values: 900000-1000x60}
      - {series: 'followd_handler_lag_seconds{job="followd", instance="a", handler="billing", lane="backfill"}', values: 0+60x60}
      - {series: 'followd_handler_pending_events{job="followd", instance="a", handler="billing", lane="backfill"}', values: 0+100x60}
    promql_expr_test:
      - {eval_time: 60m, expr: *firing, exp_samples: []}

  - name: a replay pages for neither its handler nor one that runs after it
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_handler_pending_events{job="followd", instance="a", handler="billing", lane="backfill"}', values: 900000-1000x60}
      - &billing_lags {series: 'followd_handler_lag_seconds{job="followd", instance="a", handler="billing", lane="live"}', values: 0+60x60}
      - &mail_lags {series: 'followd_handler_lag_seconds{job="followd", instance="a", handler="mail", lane="live"}', values: 0+60x60}
      - &billing_held {series: 'followd_handler_held{job="followd", instance="a", handler="billing"}', values: 1+0x60}
      - &mail_held {series: 'followd_handler_held{job="followd", instance="a", handler="mail"}', values: 1+0x60}
    promql_expr_test:
      - {eval_time: 60m, expr: *firing, exp_samples: []}

  - name: a pause pages for neither its handler nor one that runs after it
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_handler_paused{job="followd", instance="a", handler="billing"}', values: 1+0x300}
      - {series: 'followd_handler_replicas{job="followd", instance="a", handler="billing"}', values: 0+0x60}
      - *billing_lags
      - &billing_stuck {series: 'followd_handler_pending_events{job="followd", instance="a", handler="billing", lane="backfill"}', values: 900+0x60}
      - &billing_fails {series: 'followd_handler_failing_logs{job="followd", instance="a", handler="billing"}', values: 2+0x60}
      - *mail_lags
      - *billing_held
      - *mail_held
    promql_expr_test:
      - {eval_time: 60m, expr: *firing, exp_samples: []}
      - eval_time: 5h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerPaused", severity="warning", handler="billing"}', value: 1}

  - name: the last replica goes
    interval: 1m
    input_series:
      - {series: 'followd_build_info{job="followd", instance="a"}', values: 1 1 stale}
      - {series: 'followd_build_info{job="followd", instance="b"}', values: 1+0x9 stale}
    promql_expr_test:
      - {eval_time: 12m, expr: *firing, exp_samples: []}
      - eval_time: 14m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdNoReplica", severity="critical"}', value: 1}

  - name: an outage of Postgres pages once
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_database_up{job="followd", instance="a"}', values: 0+0x60}
      - {series: 'followd_database_up{job="followd", instance="b"}', values: 0+0x60}
      - {series: 'followd_leader{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - {series: 'followd_source_up{job="followd", instance="a", source="wamp"}', values: 0+0x60}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdDatabaseDown", severity="critical"}', value: 1}

  - name: one replica is cut off
    interval: 1m
    input_series:
      - *alive
      - *ready
      - *figures
      - {series: 'followd_database_up{job="followd", instance="b"}', values: 0+0x60}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - eval_time: 11m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdReplicaNotReady", severity="warning"}', value: 1}

  - name: one restart is quiet and three are not
    interval: 1m
    input_series:
      - *alive
      - {series: 'process_start_time_seconds{job="followd", instance="a"}', values: 1+0x9 2+0x9 3 4+0x9}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdRestarting", severity="warning"}', value: 1}

  - name: the figures time out
    interval: 1m
    input_series:
      - *alive
      - *ready
      - {series: 'followd_replicas{job="followd", instance="a"}', values: 2x9 stale}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - eval_time: 22m
        expr: *firing
        exp_samples: &no_figures
          - {labels: '{alertname="FollowdFiguresMissing", severity="warning"}', value: 1}

  - name: the figures come only now and then
    interval: 1m
    input_series:
      - *alive
      - *ready
      - {series: 'followd_replicas{job="followd", instance="a"}', values: 2 stale _x4 2 stale _x4 2 stale _x4 2 stale}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: *no_figures}

  - name: a scrape without the figures hides no lag or failure
    interval: 1m
    input_series:
      - *alive
      - *connected
      - {series: 'followd_ingest_lag_seconds{job="followd", instance="a", source="wamp", lane="live"}', values: &patchy 99x2 stale 99x2 stale 99x2 stale 99x2 stale 99x2}
      - {series: 'followd_logs_set_aside{job="followd", instance="a", source="wamp"}', values: *patchy}
      - {series: 'followd_handler_failing_logs{job="followd", instance="a", handler="billing"}', values: *patchy}
      - {series: 'followd_handler_lag_seconds{job="followd", instance="a", handler="mail", lane="live"}', values: *patchy}
    promql_expr_test:
      - eval_time: 17m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdIngestLag", severity="critical", source="wamp"}', value: 1}
          - {labels: '{alertname="FollowdLogSetAside", severity="warning", source="wamp"}', value: 1}
          - {labels: '{alertname="FollowdHandlerFailing", severity="critical", handler="billing"}', value: 1}
          - {labels: '{alertname="FollowdHandlerLag", severity="critical", handler="mail"}', value: 1}

  - name: nobody leads
    interval: 1m
    input_series:
      - *alive
      - *ready
      - *figures
      - {series: 'followd_leader{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - {series: 'followd_source_up{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - &ingest_lags {series: 'followd_ingest_lag_seconds{job="followd", instance="a", source="wamp", lane="live"}', values: 0+60x60}
      - &ingest_stuck {series: 'followd_ingest_pending_events{job="followd", instance="a", source="wamp", lane="backfill"}', values: 900+0x60}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - eval_time: 40m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdNoLeader", severity="critical", source="wamp"}', value: 1}

  - name: a source that is down pages once, and not for the other
    interval: 1m
    input_series:
      - *alive
      - *leads
      - {series: 'followd_source_up{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - *ingest_lags
      - *ingest_stuck
      - {series: 'followd_leader{job="followd", instance="a", source="wardrik"}', values: 1+0x60}
      - {series: 'followd_source_up{job="followd", instance="a", source="wardrik"}', values: 1+0x60}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - eval_time: 40m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdSourceDown", severity="critical", source="wamp"}', value: 1}

  - name: live ingest falls behind
    interval: 1m
    input_series:
      - *alive
      - *connected
      - *ingest_lags
      - {series: 'followd_ingest_lag_seconds{job="followd", instance="b", source="wamp", lane="live"}', values: 0+60x60}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - eval_time: 13m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdIngestLag", severity="critical", source="wamp"}', value: 1}

  - name: the backfill stalls
    interval: 1m
    input_series:
      - *alive
      - *connected
      - *ingest_stuck
    promql_expr_test:
      - {eval_time: 19m, expr: *firing, exp_samples: []}
      - eval_time: 21m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdBackfillStalled", severity="warning", source="wamp"}', value: 1}

  - name: a log is set aside
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_logs_set_aside{job="followd", instance="a", source="wamp"}', values: 1+0x60}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdLogSetAside", severity="warning", source="wamp"}', value: 1}

  - name: a loss fires for an hour, and a restart does not end it
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_last_loss_timestamp_seconds{job="followd", instance="a", source="wardrik"}', values: 0+0x9 600+0x9 stale _x4 600+0x90}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - eval_time: 10m
        expr: *firing
        exp_samples: &lost
          - {labels: '{alertname="FollowdEventsLost", severity="critical", source="wardrik"}', value: 1}
      - {eval_time: 23m, expr: *firing, exp_samples: *lost}
      - {eval_time: 71m, expr: *firing, exp_samples: []}

  - name: the source throttles
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="throttled"}', values: 0+5x60}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdThrottled", severity="warning", source="wamp"}', value: 1}

  - name: half of the requests fail
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="ok"}', values: 0+5x60}
      - {series: 'followd_requests_total{job="followd", instance="a", source="wamp", result="unavailable"}', values: 0+5x60}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdRequestsFailing", severity="warning", source="wamp"}', value: 1}

  - name: a malformed notice that a sweep makes up for is quiet, but a third one is not
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_malformed_notices_total{job="followd", instance="a", source="wamp"}', values: 0x34 1x39 2x4 3x4 4x60}
      - {series: 'followd_sweeps_total{job="followd", instance="a", source="wamp"}', values: 1x35 2x39 3x4 4x4 5x60}
    promql_expr_test:
      - {eval_time: 50m, expr: *firing, exp_samples: []}
      - eval_time: 96m
        expr: *firing
        exp_samples: &malformed
          - {labels: '{alertname="FollowdMalformedNotices", severity="warning", source="wamp"}', value: 1}
      - {eval_time: 120m, expr: *firing, exp_samples: []}

  - name: no sweep makes up for a malformed notice
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_malformed_notices_total{job="followd", instance="a", source="wamp"}', values: 0x4 1x60}
      - {series: 'followd_sweeps_total{job="followd", instance="a", source="wamp"}', values: 1x60}
    promql_expr_test:
      - {eval_time: 16m, expr: *firing, exp_samples: *malformed}

  - name: brief failures and backfills hide no lag
    interval: 1m
    input_series:
      - *alive
      - *billing_lags
      - *mail_lags
      - {series: 'followd_handler_failing_logs{job="followd", instance="a", handler="billing"}', values: &brief 0x5 1 0x5 1 0x5 1}
      - {series: 'followd_handler_held{job="followd", instance="a", handler="mail"}', values: *brief}
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerLag", severity="critical", handler="billing"}', value: 1}
          - {labels: '{alertname="FollowdHandlerLag", severity="critical", handler="mail"}', value: 1}

  - name: a failing handler pages once
    interval: 1m
    input_series:
      - *alive
      - *billing_fails
      - {series: 'followd_handler_failing_logs{job="followd", instance="b", handler="billing"}', values: 2+0x60}
      - *billing_lags
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - eval_time: 60m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerFailing", severity="critical", handler="billing"}', value: 1}

  - name: a handler falls behind while another is replayed
    interval: 1m
    input_series:
      - *alive
      - *billing_lags
      - {series: 'followd_handler_held{job="followd", instance="a", handler="billing"}', values: 0+0x60}
      - *mail_lags
      - *mail_held
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - eval_time: 13m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerLag", severity="critical", handler="billing"}', value: 1}

  - name: a handler's backfill stalls
    interval: 1m
    input_series:
      - *alive
      - *billing_stuck
    promql_expr_test:
      - {eval_time: 19m, expr: *firing, exp_samples: []}
      - eval_time: 21m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerBackfillStalled", severity="warning", handler="billing"}', value: 1}

  - name: a handler that was removed only warns
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_handler_replicas{job="followd", instance="a", handler="billing"}', values: 0+0x60}
      - *billing_lags
      - *billing_fails
      - *billing_stuck
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - eval_time: 60m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdHandlerNoReplica", severity="warning", handler="billing"}', value: 1}

  - name: one customer's dead token and another's flood page nobody
    interval: 1m
    input_series:
      - *alive
      - *leads
      - *connected
      - *ingest_lags
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="following"}', values: 8+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="behind"}', values: 1+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="stalled"}', values: 1+0x60}
      - *billing_lags
      - {series: 'followd_handler_installations_behind{job="followd", instance="a", handler="billing"}', values: 1+0x60}
      - {series: 'followd_events_handled_total{job="followd", instance="a", handler="billing"}', values: 0+600x60}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdSomeInstallationsBehind", severity="warning", source="wamp"}', value: 1}
          - {labels: '{alertname="FollowdSomeInstallationsBehind", severity="warning", handler="billing"}', value: 1}

  - name: most installations are stalled, although one replica has the rest
    interval: 1m
    input_series:
      - *alive
      - *leads
      - *connected
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="following"}', values: 4+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="behind"}', values: 0+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="stalled"}', values: 6+0x60}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdSomeInstallationsBehind", severity="warning", source="wamp"}', value: 1}
          - {labels: '{alertname="FollowdSourceDown", severity="critical", source="wamp"}', value: 1}

  - name: a handler that commits nothing pages, however few installations wait
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="following"}', values: 10+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="behind"}', values: 0+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="stalled"}', values: 0+0x60}
      - *billing_lags
      - {series: 'followd_handler_installations_behind{job="followd", instance="a", handler="billing"}', values: 1+0x60}
      - {series: 'followd_events_handled_total{job="followd", instance="a", handler="billing"}', values: 7+0x60}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdSomeInstallationsBehind", severity="warning", handler="billing"}', value: 1}
          - {labels: '{alertname="FollowdHandlerLag", severity="critical", handler="billing"}', value: 1}

  - name: a full disk is not blamed on the source
    interval: 1m
    input_series:
      - *alive
      - *leads
      - {series: 'followd_source_up{job="followd", instance="a", source="wamp"}', values: 0+0x60}
      - {series: 'followd_database_up{job="followd", instance="a"}', values: 0+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="following"}', values: 0+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="behind"}', values: 0+0x60}
      - {series: 'followd_installations{job="followd", instance="a", source="wamp", state="stalled"}', values: 1+0x60}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdDatabaseDown", severity="critical"}', value: 1}

  - name: the list of installations cannot be read
    interval: 1m
    input_series:
      - *alive
      - {series: 'followd_installation_list_problems{job="followd", instance="a", source="wamp"}', values: 1+0x60}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FollowdInstallationListFaulty", severity="warning", source="wamp"}', value: 1}
