# The streams of one engine. Every way to deploy reads this file, and adds where the state and the rows go.
metrics_port: 9108
keep_parts: 720  # a month of hourly parts

defaults:
  model: resnet18.a1_in1k
  fps: 5

streams:
  gate: rtsp://viewer:${CAMERA_PASSWORD}@gate.example/stream
