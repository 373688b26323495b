# Traefik's routes. discovery.py fills in the servers.
http:
  routers:
    restride:
      entryPoints: [grpc]
      rule: PathPrefix(`/`)
      middlewares: [next-replica]
      service: restride
    ping:
      entryPoints: [status]
      rule: Path(`/ping`)
      service: ping@internal

  middlewares:
    # A call that could not connect goes to another replica. Nothing is buffered, so streams pass.
    next-replica:
      retry:
        attempts: 4
        initialInterval: 20ms

  services:
    restride:
      loadBalancer:
        servers: $servers
        serversTransport: restride
        healthCheck:
          mode: grpc
          interval: 1s
          timeout: 3s

  serversTransports:
    restride:
      # Pings end the calls on a replica that has vanished without closing its connections.
      forwardingTimeouts:
        readIdleTimeout: 10s
        pingTimeout: 10s
