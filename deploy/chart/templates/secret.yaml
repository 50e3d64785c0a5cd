{{- if not .Values.existingSecret }}
{{- /* An upgrade keeps the secret that the running pods have. */}}
{{- $present := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-secret") }}
apiVersion: v1
kind: Secret
{{ include "mesh.metadata" (dict "root" . "component" "secret") }}
data:
  token: {{ dig "data" "token" (print "mesh1-" (randAlphaNum 43) | b64enc) $present | quote }}
{{- end }}
