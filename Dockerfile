# Any Debian or Ubuntu image whose python3 package is 3.11 or later.
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim

FROM ${BASE_IMAGE} AS python
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libstdc++6 python3 \
 && rm -rf /var/lib/apt/lists/*

FROM python AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
 && python3 -m venv /opt/installer \
 && python3 -m venv --without-pip /opt/restride
COPY . /source
# The server needs gguf to decode K-quants and the other GGUF types that the kernel lacks.
RUN /opt/installer/bin/pip --python /opt/restride/bin/python install --no-cache-dir "/source[s3,gguf]"

FROM python
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin restride \
 && install --directory --owner 10001 --group 10001 /var/lib/restride /var/cache/restride
COPY --from=build /opt/restride /opt/restride
# huggingface_hub needs a writable cache, and the user has no home.
ENV PATH=/opt/restride/bin:$PATH \
    RESTRIDE_LISTEN=0.0.0.0:50051 \
    RESTRIDE_CACHE_DIR=/var/cache/restride \
    HF_HOME=/tmp/huggingface
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s --retries=3 CMD ["restride", "health"]
# No shell stands between, so SIGTERM reaches the server.
ENTRYPOINT ["restride"]
CMD ["serve"]
