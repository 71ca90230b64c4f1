# CPU  docker compose up
# GPU  docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  engine:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: >-
      stream-engine run --config /etc/stream-engine/fleet.yaml
      --state /data/state --output /data/rows.parquet --metrics-host 0.0.0.0
    environment:
      STREAM_ENGINE_TOKEN: ${STREAM_ENGINE_TOKEN:?make one with openssl rand -hex 16}
      CAMERA_PASSWORD: ${CAMERA_PASSWORD:-}
    volumes:
      - ./fleet.yaml:/etc/stream-engine/fleet.yaml:ro
      - data:/data
    ports: ["127.0.0.1:9108:9108"]
    shm_size: 2200mb  # Ray reserves its object store here; a run's batches use other shared memory
    restart: unless-stopped
    stop_grace_period: 2m
    logging: {driver: local}  # it rotates
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:9108/healthz"]
      start_period: 5m

  prometheus:
    image: prom/prometheus:v2.42.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.compose.yml:/etc/prometheus/targets.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one for the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/stream-engine.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/stream-engine.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/stream-engine.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  data:
  metrics:
