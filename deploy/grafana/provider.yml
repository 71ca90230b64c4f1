apiVersion: 1
providers:
  - name: stream-engine
    type: file
    options: {path: /etc/grafana/dashboards}
