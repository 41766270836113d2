# Written from k8s/chart by `make generate`. Change it there.
# Alert rules for Prometheus.
groups:
  - name: waypost
    rules:
      - alert: WaypostDaemonDown
        expr: up{job="waypost"} == 0 or (max by (name) (max_over_time(waypost_info[6h])) unless on (name) waypost_info)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}{{ $labels.name }} does not answer."
          runbook_url: docs/runbooks.md#a-daemon-is-down
      - alert: WaypostNoStandby
        expr: waypost_standbys == 0 or waypost_postgres_synchronous_standby == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no standby daemon, or its database no synchronous standby."
          runbook_url: docs/runbooks.md#there-is-no-standby
      - alert: WaypostOffline
        expr: waypost_mode{mode="offline"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is offline. `waypost status` says why."
          runbook_url: docs/runbooks.md#the-directory-is-in-trouble
      - alert: WaypostShopSilent
        expr: waypost_machine_away_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.machine }} has not been heard from for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#a-shop-is-silent
      - alert: WaypostOutgoingStuck
        expr: max without (destination, path) (waypost_outgoing_oldest_age_seconds) > 900
          unless on (machine) waypost_machine_away_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Messages for {{ $labels.machine }} are waiting on {{ $labels.instance }}."
          runbook_url: docs/runbooks.md#messages-are-stuck
      - alert: WaypostNoConsumer
        expr: waypost_queue_oldest_age_seconds{queue!~".*[$]"} > 900 and waypost_queue_consumers == 0
          and increase(waypost_queue_removed_total[15m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has messages, and nobody receives them."
          runbook_url: docs/runbooks.md#a-queue-has-no-consumer
      - alert: WaypostPoison
        expr: waypost_queue_poison_depth > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has poison messages."
          runbook_url: docs/runbooks.md#there-are-poison-messages-or-dead-letters
      - alert: WaypostDeadLetters
        expr: waypost_dead_letters > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds dead letters."
          runbook_url: docs/runbooks.md#there-are-poison-messages-or-dead-letters
      - alert: WaypostQueueNearlyFull
        expr: waypost_queue_bytes / waypost_queue_quota_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} is near its quota."
          runbook_url: docs/runbooks.md#a-queue-has-no-consumer
      - alert: WaypostDiskFilling
        expr: waypost_disk_free_bytes / waypost_disk_bytes < 0.1
          or (predict_linear(waypost_disk_free_bytes[1h], 4 * 3600) < 0 and waypost_disk_free_bytes / waypost_disk_bytes < 0.5)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within hours."
          runbook_url: docs/runbooks.md#grow-a-full-volume
      - alert: WaypostMessagesMissing
        expr: waypost_missing_messages > 0
        labels: {severity: critical}
        annotations:
          summary: "Messages from {{ $labels.origin }} are missing at {{ $labels.queue }}."
          runbook_url: docs/runbooks.md#messages-are-missing
      - alert: WaypostSlowDisk
        expr: rate(waypost_commit_seconds_sum[5m]) / rate(waypost_commit_seconds_count[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Commits on {{ $labels.instance }} are slow."
          runbook_url: docs/runbooks.md#commits-are-slow
      - alert: WaypostDirectoryLostEtcd
        expr: waypost_directory_linked == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd, so public queues cannot be created."
          runbook_url: docs/runbooks.md#the-directory-is-in-trouble
      - alert: WaypostEtcdMemberLost
        expr: count(etcd_server_has_leader{job="waypost"} == 1) < 3
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The bundled etcd has lost a member, and would not outlive the loss of another."
          runbook_url: docs/runbooks.md#replace-an-etcd-member
      - alert: WaypostReplicationBehind
        expr: waypost_directory_replication_lag_seconds > waypost_directory_delay_seconds + 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds changes beyond its delay. Is it paused?"
          runbook_url: docs/runbooks.md#the-directory-is-in-trouble
      - alert: WaypostCertificateExpiring
        expr: waypost_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.name }} expires within 30 days."
          runbook_url: docs/runbooks.md#renew-certificates
