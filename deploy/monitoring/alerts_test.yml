# promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: only the daemon that sheds load is overloaded
    interval: 1m
    input_series:
      - { series: 'recurd_requests_total{instance="a", command="advance"}', values: 0+1000x20 }
      - { series: 'recurd_errors_total{instance="a", status="busy"}', values: 0+100x20 }
      - { series: 'recurd_requests_total{instance="b", command="advance"}', values: 0+1000x20 }
      - { series: 'recurd_errors_total{instance="b", status="busy"}', values: 0+1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="RecurdOverloaded", alertstate="firing", instance="a", severity="warning"}'
            value: 1

  - name: a tier full of evictable checkpoints is no alarm, but one full of saves is
    interval: 1m
    input_series:
      - { series: 'recurd_disk_budget_bytes{instance="a"}', values: 100x20 }
      - { series: 'recurd_disk_used_bytes{instance="a"}', values: 100x20 }
      - { series: 'recurd_disk_saved_bytes{instance="a"}', values: 10x20 }
      - { series: 'recurd_disk_budget_bytes{instance="b"}', values: 100x20 }
      - { series: 'recurd_disk_saved_bytes{instance="b"}', values: 95x20 }
      - { series: 'recurd_disk_budget_bytes{instance="diskless"}', values: 0x20 }
      - { series: 'recurd_disk_saved_bytes{instance="diskless"}', values: 0x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="RecurdNearlyFull", alertstate="firing", instance="b", severity="warning"}'
            value: 1
