groups:
  - name: stream-engine
    rules:
      - alert: EngineDown
        expr: up{job="stream-engine"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The engine at {{ $labels.instance }} does not answer."

      - alert: StreamDown
        expr: stream_engine_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} is giving no answers. Its events say why."

      # Frames that a rate limit leaves out are meant to be dropped.
      - alert: StreamFallingBehind
        expr: |
          sum without (reason) (rate(stream_engine_frames_dropped_total{reason="behind"}[5m]))
            > 0.05 * rate(stream_engine_frames_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} drops frames. Lower --fps, or add cores or a GPU."

      - alert: WorseThanFrozen
        expr: |
          (
              sum without (model) (increase(stream_engine_compared_correct_frames_total{model="frozen"}[1h]))
            - sum without (model) (increase(stream_engine_compared_correct_frames_total{model="adapted"}[1h]))
          ) / (increase(stream_engine_compared_frames_total[1h]) >= 200) > 0.03
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On labelled frames, adaptation costs {{ $labels.stream }} {{ $value | humanizePercentage }} of accuracy."

      # The same finding without labels.
      - alert: GuardFallenBack
        expr: avg_over_time(stream_engine_guard_fallen_back[15m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The guard finds the learner of {{ $labels.stream }} worse than the frozen model."

      - alert: RepeatedRollbacks
        expr: sum without (kind) (increase(stream_engine_events_total{kind="rollback"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The guard keeps rolling {{ $labels.stream }} back. Try another method, or a lower rate."

      - alert: PictureStuck
        expr: |
          sum without (reason) (rate(stream_engine_guard_skipped_frames_total[5m]))
            > 0.9 * rate(stream_engine_frames_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The picture of {{ $labels.stream }} is blank or does not change."

      # Ten times the default of --checkpoint-every.
      - alert: StaleCheckpoint
        expr: time() - max without (stream) (stream_engine_checkpoint_timestamp_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has written no checkpoint for {{ $value | humanizeDuration }}."

      - alert: DeliveryFailing
        expr: max without (stream) (stream_engine_delivery_failing) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot deliver to its {{ $labels.target }}. Is a disk full?"
