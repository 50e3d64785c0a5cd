{{- $node := include "mesh.nodeSettings" (dict "root" . "given" .Values.head) | fromJson }}
{{- $head := dict "root" . "component" "head" "node" $node }}
apiVersion: apps/v1
kind: Deployment
{{ include "mesh.metadata" $head }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "mesh.labels" $head | nindent 6 }}
  template:
    {{- include "mesh.nodePod" $head | nindent 4 }}
---
{{ include "mesh.service" (merge (dict "name" "drivers" "type" .Values.drivers.serviceType "port" 10001) $head) }}
---
{{ include "mesh.service" (merge (dict "name" "serve" "type" .Values.serve.serviceType "port" .Values.serve.port) $head) }}
