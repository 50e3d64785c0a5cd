{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "mesh.metadata" (dict "root" $ "component" "ingress") }}
spec:
  podSelector:
    matchLabels:
      {{- include "mesh.labels" (dict "root" $) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On any port: Gloo and NCCL choose their own.
    - from:
        - podSelector:
            matchLabels:
              {{- include "mesh.labels" (dict "root" $) | nindent 14 }}
    {{- range list (list .driversFrom 10001) (list .dashboardFrom 8265) (list .serveFrom $.Values.serve.port) }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- if first . }}
    - from: {{ toJson (first .) }}
      ports: [{port: {{ last . }}}]
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
