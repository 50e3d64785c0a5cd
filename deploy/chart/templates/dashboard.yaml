{{- if .Values.dashboard.enabled }}
{{- $dashboard := dict "root" . "component" "dashboard" }}
apiVersion: apps/v1
kind: Deployment
{{ include "mesh.metadata" $dashboard }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "mesh.labels" $dashboard | nindent 6 }}
  template:
    {{- include "mesh.controlPod" $dashboard | nindent 4 }}
        - {name: tmp, emptyDir: {}}
      containers:
        {{- include "mesh.container" (dict
          "root" . "name" "dashboard" "resources" .Values.dashboard.resources
          "command" (list "mesh-dashboard" "run" "--host=0.0.0.0" "--port=8265")
          "mounts" (list (dict "name" "tmp" "mountPath" "/tmp"))) | nindent 8 }}
          ports:
            - {name: dashboard, containerPort: 8265}
          readinessProbe:
            httpGet: {path: /healthz, port: 8265}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8265}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
---
{{ include "mesh.service" (merge (dict "type" .Values.dashboard.serviceType "port" 8265) $dashboard) }}
{{- end }}
