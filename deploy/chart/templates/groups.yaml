{{- $seen := dict }}
{{- range .Values.groups }}
{{- if hasKey $seen .name }}
  {{- fail (printf "two groups are named %s" .name) }}
{{- end }}
{{- $_ := set $seen .name true }}
{{- if or (eq (hasKey . "replicas") (hasKey . "maxReplicas")) (and (hasKey . "replicas") (hasKey . "minReplicas")) }}
  {{- fail (printf "the group %s needs either replicas, or maxReplicas and perhaps minReplicas" .name) }}
{{- end }}
{{- $node := include "mesh.nodeSettings" (dict "root" $ "given" .) | fromJson }}
{{- $group := dict "root" $ "component" "node" "name" (print "nodes-" .name) "node" $node }}
---
{{- if hasKey . "maxReplicas" }}
# The autoscaler makes this group's pods from it.
apiVersion: v1
kind: PodTemplate
{{ include "mesh.metadata" $group }}
template:
  {{- include "mesh.nodePod" $group | nindent 2 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
{{ include "mesh.metadata" $group }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels:
      {{- include "mesh.labels" $group | nindent 6 }}
      mesh/group: {{ quote .name }}
  template:
    {{- include "mesh.nodePod" $group | nindent 4 }}
{{- end }}
{{- end }}
