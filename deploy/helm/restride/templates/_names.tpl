{{- define "restride.name" -}}
{{- contains "restride" .Release.Name | ternary .Release.Name (printf "%s-restride" .Release.Name) -}}
{{- end }}

{{- define "restride.selector" -}}
app.kubernetes.io/name: restride
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "restride.metadata" -}}
name: {{ include "restride.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "restride.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
