# The engine as Prometheus finds it inside Compose.
- targets: ["engine:9108"]
