# Restride behind Traefik. docs/deployment.md explains the variables.
#
#   docker compose up --scale restride=3
#   docker compose --profile metrics up

name: restride

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }

services:
  restride:
    <<: *confined
    build:
      context: .
      args: [BASE_IMAGE]
    environment:
      RESTRIDE_TOKEN: ${RESTRIDE_TOKEN:-}
      RESTRIDE_LOG_LEVEL: ${RESTRIDE_LOG_LEVEL:-info}
      RESTRIDE_METRICS_LISTEN: 0.0.0.0:9464
      # Longer than Traefik needs to see NOT_SERVING, so that no call reaches a server that refuses it.
      RESTRIDE_DRAIN_DELAY: "3"
      RESTRIDE_DRAIN_TIMEOUT: "25"
    stop_grace_period: 30s
    # The server takes half of this as its budget for jobs.
    mem_limit: ${RESTRIDE_CONTAINER_MEMORY:-4g}
    memswap_limit: ${RESTRIDE_CONTAINER_MEMORY:-4g}
    healthcheck:
      test: [CMD, restride, health]
      interval: 10s
      timeout: 5s
      start_period: 20s
    networks: [backend]

  # Tells Traefik the replicas' addresses, so that no container needs the Docker socket.
  discovery:
    <<: *confined
    image: docker.io/library/python:3.13-alpine
    command: [python, /etc/traefik/discovery.py, --listen, "0.0.0.0:8000", "restride:50051"]
    init: true
    user: "65534:65534"
    volumes: ["./deploy/traefik:/etc/traefik:ro"]
    mem_limit: 64m
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8000"]
      interval: 5s
      timeout: 5s
      start_period: 10s
    networks: [backend]

  traefik:
    <<: *confined
    image: docker.io/library/traefik:v3.7
    user: "65534:65534"
    volumes: ["./deploy/traefik:/etc/traefik:ro"]
    ports: ["${RESTRIDE_PUBLISH:-127.0.0.1:50051}:50051"]
    environment:
      GOMEMLIMIT: 400MiB
      # Docker hands the host's proxy to containers, and the replicas are not behind it.
      NO_PROXY: "*"
    stop_grace_period: 30s
    mem_limit: 512m
    healthcheck:
      test: [CMD, traefik, healthcheck]
      interval: 5s
      timeout: 5s
      start_period: 10s
    depends_on:
      restride: { condition: service_healthy }
      discovery: { condition: service_healthy }
    networks: [default, backend]

  prometheus:
    <<: *confined
    profiles: [metrics]
    image: docker.io/prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["${RESTRIDE_PROMETHEUS_PUBLISH:-127.0.0.1:9090}:9090"]
    mem_limit: 512m
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 20s
    networks: [default, backend]

networks:
  # The servers have no route out, and no published port.
  backend:
    internal: true

volumes:
  metrics:
