# One image for every command. PyTorch's Linux wheels bring CUDA along, so it serves CPUs and NVIDIA GPUs alike.
FROM python:3.11-slim AS build
# "[hf]" adds the Hugging Face encoders.
ARG EXTRAS=""
RUN python -m venv /opt/venv
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY conf conf
COPY topk_train topk_train
RUN --mount=type=cache,target=/root/.cache/pip /opt/venv/bin/pip install ".${EXTRAS}"

FROM python:3.11-slim
# A named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 trainer \
    && install -d -o trainer -g trainer /workspace /workspace/outputs /workspace/cache
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TOPK_TRAIN_DATA=/workspace/cache \
    NUMBA_CACHE_DIR=/workspace/cache/numba \
    HF_HOME=/workspace/cache/huggingface \
    TORCH_HOME=/workspace/cache/torch
USER 1000:1000
WORKDIR /workspace
EXPOSE 8000
ENTRYPOINT ["python", "-m", "topk_train"]
