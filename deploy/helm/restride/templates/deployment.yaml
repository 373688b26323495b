{{- $tls := .Values.tls.existingSecret }}
{{- if and .Values.tls.requireClientCertificate (not $tls) }}
{{- fail "tls.requireClientCertificate needs tls.existingSecret, a Secret with tls.crt, tls.key and ca.crt." }}
{{- end }}
{{- if hasKey .Values.env "RESTRIDE_MEMORY_LIMIT" }}
{{- fail "set memoryBudgetMiB in place of env.RESTRIDE_MEMORY_LIMIT, so that the pod's memory follows it." }}
{{- end }}
{{- if hasKey .Values.env "RESTRIDE_STORE" }}
{{- fail "set store.url or store.existingClaim in place of env.RESTRIDE_STORE, so that the pod gets a cache volume." }}
{{- end }}
{{- if hasKey .Values.env "RESTRIDE_CACHE_LIMIT" }}
{{- fail "set cache.limitGiB in place of env.RESTRIDE_CACHE_LIMIT, so that the pod's disk request follows it." }}
{{- end }}
{{- if hasKey .Values.env "RESTRIDE_CACHE_READERS" }}
{{- fail "set cache.readers in place of env.RESTRIDE_CACHE_READERS." }}
{{- end }}
{{- if and .Values.store.url .Values.store.existingClaim }}
{{- fail "store.url and store.existingClaim are both set. Give one." }}
{{- end }}
{{- if and .Values.store.filesSecret (not .Values.store.url) }}
{{- fail "store.filesSecret is for a store on S3. Set store.url too." }}
{{- end }}
{{- $store := empty .Values.store.existingClaim | ternary .Values.store.url "/var/lib/restride" }}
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
  replicas: {{ int .Values.replicas }}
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
      {{- if .Values.token.value }}
      {{- /* A new token replaces the pods. */}}
      {{- $_ := set $annotations "checksum/token" (print .Values.token.value .Values.token.readValue | sha256sum) }}
      {{- end }}
      annotations:
        {{- merge (dict) .Values.podAnnotations $annotations | toYaml | nindent 8 }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # A Service named restride would otherwise set RESTRIDE_* variables of its own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        {{- if $store }}
        # Makes the volumes writable by the image's user.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: restride
          image: {{ printf "%s:%s" .Values.image.repository (include "restride.text" .Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - { name: RESTRIDE_LISTEN, value: "0.0.0.0:50051" }
            - { name: RESTRIDE_METRICS_LISTEN, value: "0.0.0.0:9464" }
            - { name: RESTRIDE_MEMORY_LIMIT, value: {{ $budget }}MiB }
            - { name: RESTRIDE_DRAIN_DELAY, value: {{ include "restride.text" .Values.drain.delaySeconds | quote }} }
            - { name: RESTRIDE_DRAIN_TIMEOUT, value: {{ include "restride.text" .Values.drain.timeoutSeconds | quote }} }
            {{- if or .Values.token.existingSecret .Values.token.value }}
            {{- $secret := .Values.token.existingSecret | default (include "restride.name" .) | quote }}
            - name: RESTRIDE_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ $secret }}, key: token }
            - name: RESTRIDE_READ_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ $secret }}, key: read-token, optional: true }
            {{- end }}
            {{- if $store }}
            - { name: RESTRIDE_STORE, value: {{ quote $store }} }
            - { name: RESTRIDE_CACHE_DIR, value: /var/cache/restride }
            - { name: RESTRIDE_CACHE_LIMIT, value: {{ int .Values.cache.limitGiB }}GiB }
            - { name: RESTRIDE_CACHE_READERS, value: {{ .Values.cache.readers | default "group" }} }
            {{- end }}
            {{- if $tls }}
            - { name: RESTRIDE_TLS_CERT, value: /etc/restride/tls/tls.crt }
            - { name: RESTRIDE_TLS_KEY, value: /etc/restride/tls/tls.key }
            {{- end }}
            {{- if .Values.tls.requireClientCertificate }}
            - { name: RESTRIDE_TLS_CLIENT_CA, value: /etc/restride/tls/ca.crt }
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - { name: {{ quote $name }}, value: {{ include "restride.text" $value | quote }} }
            {{- end }}
          {{- with .Values.store.existingSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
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
              cpu: {{ include "restride.text" .Values.cpu.request | quote }}
              memory: {{ $memory }}Mi
              {{- if and $store (not .Values.cache.volume) }}
              ephemeral-storage: {{ int .Values.cache.limitGiB }}Gi
              {{- end }}
            limits:
              {{- with .Values.cpu.limit }}
              cpu: {{ include "restride.text" . | quote }}
              {{- end }}
              memory: {{ $memory }}Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      {{- if or $tls $store }}
          volumeMounts:
            {{- if $tls }}
            - { name: tls, mountPath: /etc/restride/tls, readOnly: true }
            {{- end }}
            {{- if $store }}
            - { name: cache, mountPath: /var/cache/restride }
            {{- end }}
            {{- if .Values.store.filesSecret }}
            - { name: store-files, mountPath: /etc/restride/store, readOnly: true }
            {{- end }}
            {{- if .Values.store.existingClaim }}
            - { name: models, mountPath: {{ $store }} }
            {{- end }}
      volumes:
        {{- if $tls }}
        - name: tls
          secret: { secretName: {{ quote $tls }} }
        {{- end }}
        {{- if $store }}
        - name: cache
          {{- .Values.cache.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- end }}
        {{- with .Values.store.filesSecret }}
        - name: store-files
          secret: { secretName: {{ quote . }} }
        {{- end }}
        {{- with .Values.store.existingClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ quote . }} }
        {{- end }}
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
