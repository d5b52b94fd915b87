# Each instance but "well" and "idle" has one trouble, and must raise only the alerts for that.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="dsparkd", instance="well"}', values: 1x40}
      - {series: 'dsparkd_ready{instance="well"}', values: 1x40}
      - {series: 'dsparkd_failures_total{instance="well", reason="config_mismatch"}', values: 1x40}
      - {series: 'dsparkd_failures_total{instance="well", reason="bad_entries"}', values: 0+1x40}
      - {series: 'dsparkd_step_frames_total{instance="well"}', values: 0+1000x40}
      - {series: 'dsparkd_step_seconds_bucket{instance="well", le="0.032768"}', values: 0+1000x40}
      - {series: 'dsparkd_step_seconds_bucket{instance="well", le="+Inf"}', values: 0+1000x40}
      - {series: 'dsparkd_accepted_drafts_total{instance="well"}', values: 0+1600x40}
      - {series: 'dsparkd_verified_rounds_total{instance="well"}', values: 0+1000x40}
      - {series: 'dsparkd_engine_connected{instance="well", transport="o1rdma"}', values: 1x40}
      - {series: 'dsparkd_engine_connected{instance="well", transport="tcp"}', values: 0x40}
      - {series: 'dsparkd_plugin_decode_seconds_total{instance="well"}', values: 0+60x40}
      - {series: 'dsparkd_plugin_undrafted_seconds_total{instance="well"}', values: 0+90x40}
      - {series: 'dsparkd_plugin_rounds_total{instance="well", outcome="drafted"}', values: 0+1000x40}
      - {series: 'dsparkd_plugin_rounds_total{instance="well", outcome="timeout"}', values: 0+10x40}
      - {series: 'dsparkd_plugin_short_windows_total{instance="well"}', values: 0+50x40}
      - {series: 'dsparkd_plugin_decode_seconds_total{instance="idle"}', values: 60x40}
      - {series: 'dsparkd_plugin_undrafted_seconds_total{instance="idle"}', values: 50x40}

      - {series: 'up{job="dsparkd", instance="down"}', values: 0x40}
      - {series: 'dsparkd_ready{instance="unready"}', values: 0x40}
      - {series: 'dsparkd_failures_total{instance="refusing", reason="identity_mismatch"}', values: 0+6x40}
      - {series: 'dsparkd_failures_total{instance="probed", reason="identity_mismatch"}', values: 0x27 1x12}
      - {series: 'dsparkd_engine_connected{instance="probed", transport="o1rdma"}', values: 0x40}
      - {series: 'dsparkd_engine_connected{instance="refusing", transport="o1rdma"}', values: 0x40}
      - {series: 'dsparkd_failures_total{instance="failing", reason="failed_entries"}', values: 0+20x40}
      - {series: 'dsparkd_step_frames_total{instance="failing"}', values: 0+1000x40}
      - {series: 'dsparkd_step_seconds_bucket{instance="slow", le="0.032768"}', values: 0+950x40}
      - {series: 'dsparkd_step_seconds_bucket{instance="slow", le="0.065536"}', values: 0+1000x40}
      - {series: 'dsparkd_step_seconds_bucket{instance="slow", le="+Inf"}', values: 0+1000x40}
      - {series: 'dsparkd_accepted_drafts_total{instance="rejected"}', values: 0+10x40}
      - {series: 'dsparkd_verified_rounds_total{instance="rejected"}', values: 0+1000x40}
      - {series: 'dsparkd_engine_connected{instance="tcp", transport="o1tcp"}', values: 1x40}
      - {series: 'dsparkd_takeovers_total{instance="fought over"}', values: 0+60x40}
      - {series: 'dsparkd_plugin_decode_seconds_total{instance="paused"}', values: 0+60x40}
      - {series: 'dsparkd_plugin_undrafted_seconds_total{instance="paused"}', values: 0+60x40}
      - {series: 'dsparkd_plugin_rounds_total{instance="losing", outcome="drafted"}', values: 0+900x40}
      - {series: 'dsparkd_plugin_rounds_total{instance="losing", outcome="timeout"}', values: 0+100x40}
      - {series: 'dsparkd_plugin_rounds_total{instance="short", outcome="drafted"}', values: 0+1000x40}
      - {series: 'dsparkd_plugin_short_windows_total{instance="short"}', values: 0+300x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="DsparkdDown", instance="down"}', value: 1}
          - {labels: '{alertname="DsparkdNotReady", instance="unready"}', value: 1}
          - {labels: '{alertname="DsparkdRefusedItsEngine", instance="refusing"}', value: 1}
          - {labels: '{alertname="DsparkdRefusedAHello", instance="refusing"}', value: 1}
          - {labels: '{alertname="DsparkdRefusedAHello", instance="probed"}', value: 1}
          - {labels: '{alertname="DsparkdEnginesFight", instance="fought over"}', value: 1}
          - {labels: '{alertname="DsparkdFailingSteps", instance="failing"}', value: 1}
          - {labels: '{alertname="DsparkdNearTheDeadline", instance="slow"}', value: 1}
          - {labels: '{alertname="DsparkdDraftsAreRejected", instance="rejected"}', value: 1}
          - {labels: '{alertname="DsparkdEngineOnTcp", instance="tcp"}', value: 1}
          - {labels: '{alertname="DsparkdDoesNotPay", instance="paused"}', value: 1}
          - {labels: '{alertname="DsparkdRoundsAreLost", instance="losing"}', value: 1}
          - {labels: '{alertname="DsparkdWindowsAreShort", instance="short"}', value: 1}
