# docker build -f deploy/Dockerfile -t recurd .
# docker run --gpus device=0 --stop-timeout 600 -v recurd:/var/lib/recurd -v recurd-socket:/run/recurd recurd
#
# vLLM with recurd's plug-in, to run beside that daemon as compose.yaml does:
# docker build -f deploy/Dockerfile -t recurd-vllm --target vllm .

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates cmake git ninja-build
WORKDIR /src
COPY . .
RUN deploy/build -DRECURD_CUDA=ON -DRECURD_TESTS=OFF \
    && cmake --install build --strip --prefix /opt/recurd

# The wheel runs on no C library older than its builder's, so this is the older Ubuntu.
FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS wheel
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git python3-pip python3-venv
WORKDIR /src
COPY . .
RUN python3 -m pip wheel --no-deps --wheel-dir /wheel .

# The user is the daemon's, so it may connect. Its home holds the weights and vLLM's caches.
FROM vllm/vllm-openai:v0.36.0 AS vllm
RUN --mount=from=wheel,source=/wheel,target=/wheel python3 -m pip install --no-deps /wheel/*.whl \
    && useradd --uid 10001 --create-home --shell /usr/sbin/nologin recurd
ENV HOME=/home/recurd RECURD_URL=/run/recurd/recurd.sock
USER 10001:10001
ENTRYPOINT ["vllm", "serve"]

# The CUDA runtime is linked in, and NVIDIA's container toolkit brings the driver.
FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin recurd \
    && install -d -o recurd -g recurd -m 0700 /var/lib/recurd \
    && install -d -o recurd -g recurd -m 0755 /run/recurd
COPY --from=build /opt/recurd /opt/recurd
ENV PATH=/opt/recurd/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RECURD_LISTEN=/run/recurd/recurd.sock \
    RECURD_URL=/run/recurd/recurd.sock \
    RECURD_STATE_DIR=/var/lib/recurd \
    RECURD_METRICS=:7412 \
    RECURD_LOG_FORMAT=json
USER 10001:10001
VOLUME /var/lib/recurd
EXPOSE 7412
HEALTHCHECK --start-period=10m CMD ["recurd-cli", "--timeout", "5", "ping"]
ENTRYPOINT ["recurd"]
