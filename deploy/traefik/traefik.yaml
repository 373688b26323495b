# What Traefik reads when it starts. Its routes are in routes.yaml, which discovery.py serves.
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  grpc:
    address: ":50051"
    transport:
      respondingTimeouts:
        # The default cuts every stream at 60 seconds. The servers drop a stalled call themselves.
        readTimeout: 0s
      lifeCycle:
        graceTimeOut: 25s
  status:
    address: ":8082"

providers:
  http:
    endpoint: http://discovery:8000
    pollInterval: 1s

ping:
  entryPoint: status
  # routes.yaml routes it, so Traefik is healthy only once it has its routes.
  manualRouting: true

metrics:
  prometheus:
    entryPoint: status

log:
  level: WARN
  format: json
