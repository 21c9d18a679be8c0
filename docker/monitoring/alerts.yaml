groups:
  - name: tokentide
    rules:
      - alert: TokentideNotServing
        expr: up{job="tokentide"} == 0 or tokentide_ready == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} is loading, down or draining"
      - alert: TokentideEngineRestarted
        expr: increase(tokentide_engine_restarts_total[15m]) > 0
        annotations:
          summary: "The engine of {{ $labels.instance }} failed; the log has the cause"
      - alert: TokentideOverloaded
        expr: rate(tokentide_refusals_total{cause="overloaded"}[5m]) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests; add a replica"
