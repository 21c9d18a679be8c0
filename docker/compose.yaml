# docker compose -f docker/compose.yaml up --build
name: tokentide

include:
  - monitoring/compose.yaml

services:
  tokentide:
    image: tokentide
    build:
      context: ..
      dockerfile: docker/Dockerfile
    restart: unless-stopped
    # Reaps the MPI ranks that an engine's restart orphans.
    init: true
    # Above drain_timeout_s, so that open streams can finish.
    stop_grace_period: 1m
    # Triton's own ports take no key, so all four stay on this machine.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
      - 127.0.0.1:8080:8080
    # Each is passed on from your shell, if it is set there.
    environment:
      - HF_TOKEN
      - TOKENTIDE_API_KEY
      - TOKENTIDE_MODEL
      - TOKENTIDE_MAX_SEQ_LEN
      - TOKENTIDE_TENSOR_PARALLEL_SIZE
    volumes:
      - cache:/cache
    # Triton's Python backend and NCCL both use it, and Docker's default is 64 MB.
    shm_size: 8gb
    ulimits:
      memlock: -1
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
