# vLLM with recurd beside it; see docs/guides/vllm.md.
#   MODEL=Qwen/Qwen3.5-9B docker compose -f deploy/compose.yaml up --build
name: recurd

services:
  recurd:
    build: { context: .., dockerfile: deploy/Dockerfile }
    restart: unless-stopped
    stop_grace_period: 10m # to write what the disk lacks
    environment:
      RECURD_DEVICE: cpu # vLLM has the GPU
      RECURD_DEVICE_MEMORY: 1Gi
      RECURD_HOST_MEMORY: 32Gi
    volumes:
      - socket:/run/recurd
      - states:/var/lib/recurd

  vllm:
    build: { context: .., dockerfile: deploy/Dockerfile, target: vllm }
    restart: unless-stopped
    depends_on: [recurd]
    command:
      - ${MODEL:-Qwen/Qwen3.5-9B}
      - '--additional-config={"recurd_kernels": true}'
      - '--kv-transfer-config={"kv_connector": "RecurdConnector", "kv_role": "kv_both"}'
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 4g
    volumes:
      - socket:/run/recurd
      - home:/home/recurd # the weights, and vLLM's compiled kernels
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  socket:
  states:
  home:
