{{- $tls := .Values.tls.existingSecret }}
{{- if and .Values.tls.requireClientCertificate (not $tls) }}
{{- fail "tls.requireClientCertificate needs tls.existingSecret, a Secret with tls.crt, tls.key and ca.crt." }}
{{- end }}
{{- if hasKey .Values.env "RESTRIDE_MEMORY_LIMIT" }}
{{- fail "set memoryBudgetMiB in place of env.RESTRIDE_MEMORY_LIMIT, so that the pod's memory follows it." }}
{{- end }}
{{- /* The kubelet's gRPC probe cannot speak TLS. */}}
{{- $probe := empty $tls | ternary "grpc" "tcpSocket" }}
{{- /* Beside its jobs, a server holds plans, buffers that it keeps for reuse, and Python itself. */}}
{{- $budget := int .Values.memoryBudgetMiB }}
{{- $memory := add $budget (div $budget 2) 256 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "restride.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "restride.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "restride.selector" . | nindent 8 }}
      {{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464" }}
      {{- with .Values.token.value }}
      {{- /* A new token replaces the pods. */}}
      {{- $_ := set $annotations "checksum/token" (sha256sum .) }}
      {{- end }}
      annotations:
        {{- merge (dict) .Values.podAnnotations $annotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named restride would otherwise set RESTRIDE_* variables of its own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: restride
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - { name: RESTRIDE_LISTEN, value: "0.0.0.0:50051" }
            - { name: RESTRIDE_METRICS_LISTEN, value: "0.0.0.0:9464" }
            - { name: RESTRIDE_MEMORY_LIMIT, value: {{ $budget }}MiB }
            - { name: RESTRIDE_DRAIN_DELAY, value: {{ quote .Values.drain.delaySeconds }} }
            - { name: RESTRIDE_DRAIN_TIMEOUT, value: {{ quote .Values.drain.timeoutSeconds }} }
            {{- if or .Values.token.existingSecret .Values.token.value }}
            - name: RESTRIDE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.token.existingSecret | default (include "restride.name" .) | quote }}
                  key: token
            {{- end }}
            {{- if $tls }}
            - { name: RESTRIDE_TLS_CERT, value: /etc/restride/tls/tls.crt }
            - { name: RESTRIDE_TLS_KEY, value: /etc/restride/tls/tls.key }
            {{- end }}
            {{- if .Values.tls.requireClientCertificate }}
            - { name: RESTRIDE_TLS_CLIENT_CA, value: /etc/restride/tls/ca.crt }
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - { name: {{ quote $name }}, value: {{ quote $value }} }
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            {{ $probe }}: { port: 50051 }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            {{ $probe }}: { port: 50051 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            {{ $probe }}: { port: 50051 }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: {{ quote .Values.cpu.request }}
              memory: {{ $memory }}Mi
            limits:
              {{- with .Values.cpu.limit }}
              cpu: {{ quote . }}
              {{- end }}
              memory: {{ $memory }}Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          {{- if $tls }}
          volumeMounts:
            - { name: tls, mountPath: /etc/restride/tls, readOnly: true }
      volumes:
        - name: tls
          secret:
            secretName: {{ quote $tls }}
          {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "restride.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
