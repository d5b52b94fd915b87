# Prometheus rules for a scrape job named dsparkd. `promtool test rules deploy/alerts.test.yml` tests them.
groups:
  - name: dsparkd
    rules:
      - alert: DsparkdDown
        expr: up{job="dsparkd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The worker does not answer, so its engine decodes without drafts.

      - alert: DsparkdNotReady
        expr: dsparkd_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The worker runs but cannot draft. /readyz says why.

      # This project's client asks again every 10 s.
      - alert: DsparkdRefusedItsEngine
        expr: >-
          sum without (reason) (increase(dsparkd_failures_total{reason=~"identity_mismatch|config_mismatch"}[5m])) > 10
          and sum without (transport) (dsparkd_engine_connected) == 0
        labels: {severity: critical}
        annotations:
          summary: HELLOs keep being refused, and no engine is connected. The worker's log names the field.

      # PLI Labs' engine asks only once, and so looks like a mistyped probe.
      - alert: DsparkdRefusedAHello
        expr: >-
          sum without (reason) (dsparkd_failures_total{reason=~"identity_mismatch|config_mismatch"}) > 0
          and sum without (transport) (dsparkd_engine_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A HELLO was refused, and no engine is connected. The worker's log names the client and the field.

      - alert: DsparkdEnginesFight
        expr: increase(dsparkd_takeovers_total[5m]) > 5
        labels: {severity: critical}
        annotations:
          summary: Engines take the session from each other, so few rounds are drafted. Raise --max-engines.

      - alert: DsparkdFailingSteps
        expr: >-
          sum without (reason) (rate(dsparkd_failures_total{reason!~"no_session|malformed_frames"}[5m]))
          > 0.01 * rate(dsparkd_step_frames_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one failure in a hundred steps.

      - alert: DsparkdNearTheDeadline
        expr: histogram_quantile(0.99, rate(dsparkd_step_seconds_bucket[5m])) > 0.033
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One step in a hundred takes over 33 ms, of the 50 ms that an engine waits by default.

      - alert: DsparkdDraftsAreRejected
        expr: rate(dsparkd_accepted_drafts_total[15m]) < 0.5 * rate(dsparkd_verified_rounds_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under one draft is accepted in two rounds. The drafter may not be the target's.

      # Remove this one where TCP is intended.
      - alert: DsparkdEngineOnTcp
        expr: sum without (transport) (dsparkd_engine_connected{transport=~"tcp|o1tcp"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The engine is connected over TCP and not RDMA.

  # These read the engines' own /metrics, under any job.
  - name: dsparkd-plugin
    rules:
      # While drafting is paused because it loses, the gain is about 1.
      - alert: DsparkdDoesNotPay
        expr: >-
          rate(dsparkd_plugin_undrafted_seconds_total[15m]) < 1.05 * rate(dsparkd_plugin_decode_seconds_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The engine is under 5 % faster than it would be with no drafter. See its accepted length and its wait.

      - alert: DsparkdRoundsAreLost
        expr: >-
          sum without (outcome) (rate(dsparkd_plugin_rounds_total{outcome=~"disconnected|disabled|timeout|breaker_open|worker_error|bad_reply"}[5m]))
          > 0.05 * sum without (outcome) (rate(dsparkd_plugin_rounds_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over one round in twenty gets no answer from the worker. The engine's log says why.

      - alert: DsparkdWindowsAreShort
        expr: >-
          rate(dsparkd_plugin_short_windows_total[15m])
          > ignoring (outcome) 0.2 * rate(dsparkd_plugin_rounds_total{outcome="drafted"}[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over one round in five is drafted from part of its window. Raise row_cache_mib.
