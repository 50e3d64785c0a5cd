{{- $groups := dict }}
{{- $templates := list }}
{{- range .Values.groups }}
  {{- if hasKey . "maxReplicas" }}
    {{- if gt (int .minReplicas) (int .maxReplicas) }}
      {{- fail (printf "the group %s has minReplicas above maxReplicas" .name) }}
    {{- end }}
    {{- $node := include "mesh.nodeSettings" (dict "root" $ "given" .) | fromJson }}
    {{- $template := print $.Release.Name "-nodes-" .name }}
    {{- $templates = append $templates $template }}
    {{- $_ := set $groups .name (dict
      "min_nodes" (int .minReplicas) "max_nodes" (int .maxReplicas) "labels" $node.labels
      "resources" (merge $node.offer $node.customResources)
      "provider" (dict "pod_template" $template)) }}
  {{- end }}
{{- end }}

{{- if $groups }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,25}$" .Release.Name) }}
  {{- fail "the release's name starts those of autoscaled pods: use at most 26 letters, digits and hyphens" }}
{{- end }}
{{- $config := toYaml (dict
  "version" 1 "cluster_name" .Release.Name "groups" $groups
  "idle_timeout_s" .Values.autoscaler.idleTimeoutSeconds
  "join_timeout_s" .Values.autoscaler.joinTimeoutSeconds
  "provider" (dict "type" "kubernetes" "namespace" .Release.Namespace)) }}
{{- $name := print .Release.Name "-autoscaler" }}
{{- $autoscaler := dict "root" . "component" "autoscaler" "account" $name "annotations" (dict "mesh/config" (sha256sum $config)) }}
apiVersion: v1
kind: ConfigMap
{{ include "mesh.metadata" $autoscaler }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "mesh.metadata" $autoscaler }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "mesh.metadata" $autoscaler }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: {{ toJson $templates }}
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "mesh.metadata" $autoscaler }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
{{ include "mesh.metadata" $autoscaler }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "mesh.labels" $autoscaler | nindent 6 }}
  template:
    {{- include "mesh.controlPod" $autoscaler | nindent 4 }}
        - {name: config, configMap: {name: {{ $name }}}}
      containers:
        {{- include "mesh.container" (dict
          "root" . "name" "autoscaler" "resources" .Values.autoscaler.resources
          "command" (list "mesh-autoscaler" "run" "--config=/etc/mesh/config.yaml")
          "mounts" (list (dict "name" "config" "mountPath" "/etc/mesh" "readOnly" true))) | nindent 8 }}
          # It answers through the GCS, so silence is no reason to restart it.
          {{- include "mesh.readinessProbe" "mesh-autoscaler" | nindent 10 }}
{{- end }}
