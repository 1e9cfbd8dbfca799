groups:
  - name: recurd
    rules:
      - alert: RecurdDown
        expr: up{job="recurd"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          remedy: See its log. Exit status 3 means that its GPU failed.

      - alert: RecurdRestarting
        expr: resets(recurd_uptime_seconds[30m]) > 2
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in half an hour"
          remedy: See its log, and the kernel's for Xid errors.

      - alert: RecurdHasNoGpu
        expr: recurd_device_fallback == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} found no GPU, and serves from the CPU"
          remedy: Run recurd-cli doctor.

      - alert: RecurdSavesFail
        expr: increase(recurd_failed_saves_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Saves fail on {{ $labels.instance }}"
          remedy: See its log, and check the disk's space and health.

      - alert: RecurdDamagedFiles
        expr: recurd_damaged_files_total > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} set {{ $value }} damaged state files aside"
          remedy: Check the disk. Their sequences go on from an earlier save.

      - alert: RecurdFull
        expr: increase(recurd_errors_total{status="full"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses requests for lack of room"
          remedy: Delete sequences, or raise --device-memory, --host-memory or --disk-space.

      - alert: RecurdNearlyFull
        expr: >-
          recurd_promised_bytes
          / (recurd_device_budget_bytes + recurd_host_budget_bytes + recurd_disk_budget_bytes) > 0.9
          or recurd_disk_saved_bytes / recurd_disk_budget_bytes > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          remedy: Run recurd-cli doctor.

      - alert: RecurdOverloaded
        expr: >-
          sum without (status) (rate(recurd_errors_total{status=~"busy|expired"}[5m]))
          / sum without (command) (rate(recurd_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests"
          remedy: Send it less, or batch more sequences in each request.

      # A model makes one step for each layer and token, so set this from the target for a token.
      - alert: RecurdSlowSteps
        expr: >-
          histogram_quantile(0.99, rate(recurd_request_duration_seconds_bucket{lane="step"}[5m]))
          > 0.005
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 of a step on {{ $labels.instance }} is {{ $value | humanizeDuration }}"
          remedy: Watch recurd-cli top. Many restores mean that --device-memory is too small.

      - alert: RecurdNearALimit
        expr: >-
          recurd_connections / recurd_max_connections > 0.9
          or recurd_open_descriptors / recurd_max_descriptors > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near its limit of connections or descriptors"
          remedy: Run recurd-cli doctor.

      - alert: RecurdDeniesCallers
        expr: rate(recurd_errors_total{status="denied"}[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing callers' tokens or rights"
          remedy: Look for a caller with an old token, or for a port that is open too widely.
