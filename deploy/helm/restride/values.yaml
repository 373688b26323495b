image:
  # Build the Dockerfile, and push it to a registry that the cluster can reach.
  repository: restride
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What one pod's running jobs may hold together. The pod's memory request and limit follow from it.
memoryBudgetMiB: 2048
cpu:
  request: 1
  # Empty means none. With a limit, the executor starts no more threads than it allows.
  limit: ""

# Used when autoscaling is off.
replicas: 2
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilizationPercentage: 70

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Give one of the two, or calls need no token.
token:
  # A Secret with the key `token`.
  existingSecret: ""
  # The chart makes a Secret of it.
  value: ""

tls:
  # A Secret with the keys `tls.crt` and `tls.key`. Empty means no TLS.
  existingSecret: ""
  # Requires client certificates, signed by that Secret's `ca.crt`.
  requireClientCertificate: false

# A pod that is told to stop takes calls for delaySeconds more, and then gives those in progress timeoutSeconds.
drain:
  delaySeconds: 5
  timeoutSeconds: 25

# More settings for the server, such as RESTRIDE_LOG_LEVEL: warning.
env: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
