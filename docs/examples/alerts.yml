# Prometheus alert rules, for a scrape job named "waltee".
groups:
  - name: waltee
    rules:
      - alert: WalteeDown
        expr: up{job="waltee"} == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its primaries are keeping WAL for it."

      - alert: WalteeError
        expr: waltee_faults{severity="error"} > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.source }}: {{ $labels.kind }}. waltee status gives the remedy."

      - alert: WalteeWarning
        expr: waltee_faults{severity="warning"} > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.source }}: {{ $labels.kind }}. waltee status gives the remedy."

      - alert: WalteeSourceBehind
        expr: waltee_source_lag_seconds > 120
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.source }} is {{ $labels.stage }} {{ $value | humanizeDuration }} late."

      - alert: WalteeConsumerBehind
        expr: waltee_consumer_lag_seconds > 600
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.name }} is {{ $value | humanizeDuration }} behind {{ $labels.source }}."

      - alert: WalteeHolderNearCap
        expr: waltee_disk_held_bytes{kind!="history"} / on (instance, source) group_left waltee_disk_limit_bytes > 0.4
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} holds {{ $value | humanizePercentage }} of the max_size of {{ $labels.source }}."

      - alert: WalteeDiskFilling
        expr: predict_linear(waltee_disk_free_bytes[1h], 12 * 3600) < 0
        for: 30m
        labels: { severity: page }
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within 12 hours. waltee status shows who holds it."
