# The shadow: values for the chart nova. Name your image.
# They add one Deployment, and change nothing that the chart already runs.
images:
  tags:
    scheduler_shadow: registry.example.org/nova-scheduler-worker:2026.1

extraObjects:
  scheduler_shadow: |
    {{- $labels := tuple . "nova" "scheduler-shadow" | include "helm-toolkit.snippets.kubernetes_metadata_labels" }}
    {{- $mounts := .Values.pod.mounts.nova_scheduler.nova_scheduler | default dict }}
    {{- $snippets := .Values.pod.etcSources.nova_scheduler }}
    {{- if .Values.manifests.secret_ks_etc }}
    {{- $snippets = append $snippets (dict "secret" (dict "name" "nova-ks-etc")) }}
    {{- end }}
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: scheduler-shadow
    spec:
      replicas: 1
      strategy:
        type: Recreate
      selector:
        matchLabels:
          {{- $labels | nindent 6 }}
      template:
        metadata:
          labels:
            {{- $labels | nindent 8 }}
        spec:
          # The chart gives this account the registry's credentials.
          serviceAccountName: nova-scheduler
          automountServiceAccountToken: false
          securityContext:
            runAsUser: {{ .Values.pod.security_context.nova.pod.runAsUser }}
          nodeSelector:
            {{ .Values.labels.scheduler.node_selector_key }}: {{ .Values.labels.scheduler.node_selector_value | quote }}
          {{- if .Values.pod.tolerations.nova.enabled }}
          tolerations: {{ toJson .Values.pod.tolerations.nova.tolerations }}
          {{- end }}
          containers:
            - name: scheduler-shadow
              image: {{ .Values.images.tags.scheduler_shadow }}
              command:
                - scheduler-nova
                - --config-file=/etc/nova/nova.conf
                - --config-dir=/etc/nova/nova.conf.d
              # nova-scheduler reads the same files, so what differs is set here.
              env:
                - name: OS_SCHEDULER__SHADOW
                  value: "true"
                - name: OS_LEDGER__CONNECTION
                  value: sqlite:////tmp/shadow.sqlite
                {{- if .Values.secrets.tls.ca }}
                - name: REQUESTS_CA_BUNDLE
                  value: /etc/ssl/certs/openstack-helm.crt
                {{- end }}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: etc, mountPath: /etc/nova/nova.conf, subPath: nova.conf}
                - {name: snippets, mountPath: /etc/nova/nova.conf.d}
                {{- with .Values.conf.nova.DEFAULT.log_config_append }}
                - name: etc
                  mountPath: {{ . }}
                  subPath: {{ base . }}
                {{- end }}
                {{- if .Values.secrets.tls.ca }}
                - {name: ca, mountPath: /etc/ssl/certs/openstack-helm.crt, subPath: ca.crt}
                {{- end }}
                {{- if .Values.tls.oslo_db }}
                - {name: client-certs, mountPath: /etc/mysql/certs}
                {{- end }}
                {{- if .Values.tls.oslo_messaging }}
                - {name: client-certs, mountPath: /etc/rabbitmq/certs}
                {{- end }}
                {{- with $mounts.volumeMounts }}
                {{- toYaml . | nindent 12 }}
                {{- end }}
          volumes:
            - name: tmp
              emptyDir: {}
            - name: etc
              secret:
                secretName: nova-etc
            - name: snippets
              projected:
                sources: {{ toJson $snippets }}
            {{- with .Values.secrets.tls.ca }}
            - name: ca
              secret:
                secretName: {{ . }}
            {{- end }}
            {{- if or .Values.tls.oslo_db .Values.tls.oslo_messaging }}
            - name: client-certs
              secret:
                secretName: {{ .Values.secrets.tls.client.nova }}
            {{- end }}
            {{- with $mounts.volumes }}
            {{- toYaml . | nindent 8 }}
            {{- end }}
