# promtool test rules alerts.test.yml
# In each test, "bad" must fire and every other stream or engine must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: engines and streams that are down, but not for a moment
    interval: 1m
    input_series:
      - {series: 'up{job="stream-engine", instance="bad"}', values: 1 1 0 0 0}
      - {series: 'up{job="another", instance="other"}', values: 0x4}
      - {series: 'stream_engine_up{stream="bad"}', values: 1 1 0 0 0}
      - {series: 'stream_engine_up{stream="blinking"}', values: 1 0 1 1 0}
    alert_rule_test:
      - eval_time: 4m
        alertname: EngineDown
        exp_alerts:
          - exp_labels: {job: stream-engine, instance: bad, severity: critical}
            exp_annotations: {summary: The engine at bad does not answer.}
      - eval_time: 4m
        alertname: StreamDown
        exp_alerts:
          - exp_labels: {stream: bad, severity: critical}
            exp_annotations: {summary: bad is giving no answers. Its events say why.}

  - name: falling behind, which a rate limit is not
    interval: 1m
    input_series:
      - {series: 'stream_engine_frames_total{stream="bad"}', values: 0+300x20}
      - {series: 'stream_engine_frames_dropped_total{stream="bad", reason="behind"}', values: 0+60x20}
      - {series: 'stream_engine_frames_total{stream="limited"}', values: 0+300x20}
      - {series: 'stream_engine_frames_dropped_total{stream="limited", reason="behind"}', values: 0+3x20}
      - {series: 'stream_engine_frames_dropped_total{stream="limited", reason="rate_limit"}', values: 0+1200x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: StreamFallingBehind
        exp_alerts:
          - exp_labels: {stream: bad, severity: warning}
            exp_annotations: {summary: "bad drops frames. Lower --fps, or add cores or a GPU."}

  - name: worse than frozen, on enough labels
    interval: 1m
    input_series:
      - {series: 'stream_engine_compared_frames_total{stream="bad"}', values: 0+10x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="bad", model="frozen"}', values: 0+9x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="bad", model="adapted"}', values: 0+7x90}
      - {series: 'stream_engine_compared_frames_total{stream="helped"}', values: 0+10x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="helped", model="frozen"}', values: 0+7x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="helped", model="adapted"}', values: 0+9x90}
      - {series: 'stream_engine_compared_frames_total{stream="few"}', values: 0+1x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="few", model="frozen"}', values: 0+1x90}
      - {series: 'stream_engine_compared_correct_frames_total{stream="few", model="adapted"}', values: 0x90}
      - {series: 'stream_engine_guard_fallen_back{stream="bad"}', values: 0x60 1x29}
      - {series: 'stream_engine_guard_fallen_back{stream="helped"}', values: 0x70 1 1 0x17}
    alert_rule_test:
      - eval_time: 80m
        alertname: WorseThanFrozen
        exp_alerts:
          - exp_labels: {stream: bad, severity: warning}
            exp_annotations: {summary: "On labelled frames, adaptation costs bad 20% of accuracy."}
      - eval_time: 80m
        alertname: GuardFallenBack
        exp_alerts:
          - exp_labels: {stream: bad, severity: warning}
            exp_annotations: {summary: The guard finds the learner of bad worse than the frozen model.}

  - name: repeated rollbacks, and a picture that is stuck
    interval: 1m
    input_series:
      - {series: 'stream_engine_events_total{stream="bad", kind="rollback"}', values: 0x15 1x4 2x4 3x4 4x4}
      - {series: 'stream_engine_events_total{stream="once", kind="rollback"}', values: 0x15 1x19}
      - {series: 'stream_engine_events_total{stream="once", kind="shift"}', values: 0+1x35}
      - {series: 'stream_engine_frames_total{stream="bad"}', values: 0+300x35}
      - {series: 'stream_engine_guard_skipped_frames_total{stream="bad", reason="blank"}', values: 0+300x35}
      - {series: 'stream_engine_frames_total{stream="once"}', values: 0+300x35}
      - {series: 'stream_engine_guard_skipped_frames_total{stream="once", reason="blank"}', values: 0+30x35}
    alert_rule_test:
      - eval_time: 35m
        alertname: RepeatedRollbacks
        exp_alerts:
          - exp_labels: {stream: bad, severity: warning}
            exp_annotations: {summary: "The guard keeps rolling bad back. Try another method, or a lower rate."}
      - eval_time: 35m
        alertname: PictureStuck
        exp_alerts:
          - exp_labels: {stream: bad, severity: warning}
            exp_annotations: {summary: The picture of bad is blank or does not change.}

  - name: stale checkpoints and a full disk, once for each engine
    interval: 1m
    input_series:
      - {series: 'stream_engine_checkpoint_timestamp_seconds{instance="bad", stream="a"}', values: 60x15}
      - {series: 'stream_engine_checkpoint_timestamp_seconds{instance="bad", stream="b"}', values: 60x15}
      - {series: 'stream_engine_checkpoint_timestamp_seconds{instance="good", stream="a"}', values: 0+60x15}
      - {series: 'stream_engine_delivery_failing{instance="bad", stream="a", target="state"}', values: 0 1x14}
      - {series: 'stream_engine_delivery_failing{instance="bad", stream="b", target="state"}', values: 0 1x14}
      - {series: 'stream_engine_delivery_failing{instance="bad", stream="a", target="output"}', values: 0x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: StaleCheckpoint
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: bad has written no checkpoint for 14m 0s.}
      - eval_time: 15m
        alertname: DeliveryFailing
        exp_alerts:
          - exp_labels: {instance: bad, target: state, severity: critical}
            exp_annotations: {summary: "bad cannot deliver to its state. Is a disk full?"}
