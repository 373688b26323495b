image:
  # Build the Dockerfile, and push it to a registry that the cluster can reach.
  repository: restride
  # Empty means the chart's appVersion. Quote a tag such as "1.10" or "007", which YAML would read as another number.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What one pod's running jobs may hold together. The pod's memory request and limit follow from it.
# Each rank of a trainer holds 32 MiB while it publishes, or 96 MiB on S3. Ranks that don't fit wait their turn.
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
  # A Secret with the key `token`, and optionally `read-token`, for workers that may not publish or delete.
  existingSecret: ""
  # The chart makes a Secret of these.
  value: ""
  readValue: ""

# Where published models are kept. Give url or existingClaim, or the servers have no store and write nothing.
store:
  # s3://bucket/prefix
  url: ""
  # A Secret whose keys become variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, AWS_ENDPOINT_URL.
  existingSecret: ""
  # A Secret whose keys become files in /etc/restride/store. Name them in env: SSL_CERT_FILE for the authority of an
  # S3 service of your own, or AWS_CONFIG_FILE for a profile.
  filesSecret: ""
  # A PersistentVolumeClaim to use as a folder store. Pods on several nodes need it to be ReadWriteMany.
  # User 10001 must be able to write to it. For NFS, see docs/deployment.md.
  existingClaim: ""

# Where a server with a store keeps a copy of each version, its converted forms, and their differences.
cache:
  # To follow a trainer, allow for two versions and all their forms: 96 for a model of 16 GiB with two forms.
  limitGiB: 20
  # A volume's source, on a local disk, such as {hostPath: {path: /mnt/restride}}. Empty means an emptyDir.
  volume: {}
  # Who may read the models on that volume: owner (user 10001), group (group 10001 too) or all.
  readers: group

# For a cloud that gives pods their access to S3 through a service account.
serviceAccountName: ""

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
