{{- if .Values.token.value }}
{{- if .Values.token.existingSecret }}
{{- fail "token.value and token.existingSecret are both set. Give one." }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "restride.metadata" . | nindent 2 }}
data:
  token: {{ b64enc .Values.token.value | quote }}
{{- end }}
