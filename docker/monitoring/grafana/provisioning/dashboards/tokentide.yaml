apiVersion: 1
providers:
  - name: Tokentide
    type: file
    options:
      path: /etc/grafana/dashboards
