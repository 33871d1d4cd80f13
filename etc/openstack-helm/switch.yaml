# The switch: values for the chart nova. Name your image.
images:
  tags:
    nova_scheduler: registry.example.org/nova-scheduler-worker:2026.1

# An option under conf.nova would restart every pod of Nova, and give the database's password to
# the compute hosts. This Secret goes only into the scheduler's nova.conf.d.
pod:
  etcSources:
    nova_scheduler:
      - secret:
          name: nova-scheduler-ledger

extraObjects:
  scheduler_ledger: |
    {{- $api := tuple "oslo_db" "internal" "nova" "mysql" . | include "helm-toolkit.endpoints.authenticated_endpoint_uri_lookup" }}
    {{- $url := regexReplaceAll "/[^/]*$" $api "/nova_scheduler" }}
    {{- if .Values.tls.oslo_db }}
    {{- $url = print $url "?ssl_ca=/etc/mysql/certs/ca.crt&ssl_cert=/etc/mysql/certs/tls.crt&ssl_key=/etc/mysql/certs/tls.key" }}
    {{- end }}
    apiVersion: v1
    kind: Secret
    metadata:
      name: nova-scheduler-ledger
    stringData:
      ledger.conf: |
        [ledger]
        connection = {{ $url }}
