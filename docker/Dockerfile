# Tokentide on NVIDIA's Triton image, with that image's server, torch, transformers and TensorRT-LLM.
# From the repository's root: docker build -f docker/Dockerfile -t tokentide .
ARG TRITON_TAG=26.07-trtllm-python-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

WORKDIR /opt/tokentide
COPY pyproject.toml docker/install_requirements.py ./
RUN python3 install_requirements.py pyproject.toml
COPY README.md ./
COPY server server
COPY client client
RUN python3 -m pip install --no-cache-dir --no-deps . \
    && install -d -o 1000 -g 1000 /cache

# Downloaded models and the kernels that TensorRT-LLM compiles both go under HOME.
ENV HOME=/cache TOKENTIDE_HOST=0.0.0.0
VOLUME /cache
# The image's own triton-server.
USER 1000:1000
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --interval=30s --timeout=20s --start-period=30m CMD ["tokentide", "health"]
# NVIDIA's script checks the driver, and turns on CUDA's forward compatibility where it is needed.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "tokentide"]
CMD ["serve"]
