# Restride behind nginx. docs/deployment.md explains the variables.
#
#   docker compose up --scale restride=3
#   RESTRIDE_STORE=s3://bucket/prefix docker compose up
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
      # nginx and Prometheus call these two addresses.
      RESTRIDE_LISTEN: 0.0.0.0:50051
      RESTRIDE_METRICS_LISTEN: 0.0.0.0:9464
      # Set but empty, it means no store.
      RESTRIDE_STORE: ${RESTRIDE_STORE-/var/lib/restride}
      RESTRIDE_CACHE_DIR: ${RESTRIDE_CACHE_DIR:-/var/cache/restride}
      # Only a container that is given the volume can reach the cache.
      RESTRIDE_CACHE_READERS: ${RESTRIDE_CACHE_READERS:-all}
      RESTRIDE_TOKEN: ${RESTRIDE_TOKEN:-}
      RESTRIDE_LOG_LEVEL: ${RESTRIDE_LOG_LEVEL:-info}
      RESTRIDE_DRAIN_DELAY: ${RESTRIDE_DRAIN_DELAY:-0}
      RESTRIDE_DRAIN_TIMEOUT: ${RESTRIDE_DRAIN_TIMEOUT:-25}
      # A name with no value is passed on only if it is set, in the shell or in .env.
      RESTRIDE_CACHE_LIMIT:
      RESTRIDE_JSON:
      RESTRIDE_KERNEL:
      RESTRIDE_MEMORY_LIMIT:
      RESTRIDE_MESSAGE_LIMIT:
      RESTRIDE_QUEUE_LIMIT:
      RESTRIDE_READ_TOKEN:
      RESTRIDE_READ_TOKEN_FILE:
      RESTRIDE_SHARED_MEMORY:
      RESTRIDE_STALL_TIMEOUT:
      RESTRIDE_THREADS:
      RESTRIDE_TLS_CERT:
      RESTRIDE_TLS_CLIENT_CA:
      RESTRIDE_TLS_KEY:
      RESTRIDE_TOKEN_FILE:
      AWS_ACCESS_KEY_ID:
      AWS_ALLOW_HTTP:
      AWS_CONFIG_FILE:
      AWS_CONNECT_TIMEOUT:
      AWS_DEFAULT_REGION:
      AWS_EC2_METADATA_DISABLED:
      AWS_ENDPOINT:
      AWS_ENDPOINT_URL:
      AWS_ENDPOINT_URL_S3:
      AWS_PROFILE:
      AWS_PROXY_EXCLUDES:
      AWS_PROXY_URL:
      AWS_READ_TIMEOUT:
      AWS_REGION:
      AWS_SECRET_ACCESS_KEY:
      AWS_SERVER_SIDE_ENCRYPTION:
      AWS_SESSION_TOKEN:
      AWS_SHARED_CREDENTIALS_FILE:
      AWS_SKIP_SIGNATURE:
      AWS_SSE_KMS_KEY_ID:
      AWS_TIMEOUT:
      AWS_VIRTUAL_HOSTED_STYLE_REQUEST:
    # All replicas share both. The server writes nowhere else: even its temporary files are in the cache.
    volumes: ["models:/var/lib/restride", "cache:/var/cache/restride"]
    stop_grace_period: ${RESTRIDE_CONTAINER_STOP_TIMEOUT:-30s}
    # The server takes half of this as its budget for jobs.
    mem_limit: ${RESTRIDE_CONTAINER_MEMORY:-4g}
    memswap_limit: ${RESTRIDE_CONTAINER_MEMORY:-4g}
    healthcheck:
      test: [CMD, restride, health]
      interval: 10s
      timeout: 5s
      start_period: 20s

  nginx:
    <<: *confined
    build:
      context: deploy/nginx
      args: [BASE_IMAGE]
    ports: ["${RESTRIDE_PUBLISH:-127.0.0.1:50051}:50051"]
    tmpfs: ["/tmp:size=1m,mode=1777"]
    # Each call opens a connection to its replica. Without this, closed ones would use up the ports.
    sysctls: { net.ipv4.tcp_tw_reuse: 1 }
    stop_grace_period: ${RESTRIDE_CONTAINER_STOP_TIMEOUT:-30s}
    mem_limit: 512m
    healthcheck:
      test: [CMD, busybox, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8082"]
      interval: 5s
      timeout: 5s
      start_period: 10s
    depends_on:
      restride: { condition: service_healthy }

  prometheus:
    <<: *confined
    profiles: [metrics]
    build: deploy/prometheus
    volumes: ["metrics:/prometheus"]
    ports: ["${RESTRIDE_PROMETHEUS_PUBLISH:-127.0.0.1:9090}:9090"]
    mem_limit: 512m
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 20s

volumes:
  models:
  cache:
  metrics:
