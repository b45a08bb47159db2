# The default image runs every command. PyTorch's Linux wheels bring CUDA along, so it serves CPUs and NVIDIA GPUs alike.
# `--target inference` leaves torch out: it predicts, evaluates and serves with bag and linear models.
FROM python:3.11-slim AS source
RUN python -m venv /opt/venv
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY packaging packaging
COPY conf conf
COPY topk_train topk_train

FROM source AS build
# "[hf]" adds the Hugging Face encoders.
ARG EXTRAS=""
RUN --mount=type=cache,target=/root/.cache/pip /opt/venv/bin/pip install ".${EXTRAS}"

FROM source AS build-inference
RUN --mount=type=cache,target=/root/.cache/pip /opt/venv/bin/pip install --no-compile ./packaging/inference
# The image's user cannot write bytecode, so write it now for the modules that are used, and no others.
RUN /opt/venv/bin/python -I -c "import faiss, numba, topk_train.cli.main, topk_train.cli.predict, topk_train.cli.serve"

FROM python:3.11-slim AS runtime
# A named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 trainer \
    && install -d -o trainer -g trainer /workspace /workspace/outputs /workspace/cache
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

FROM runtime AS inference
COPY --from=build-inference /opt/venv /opt/venv

FROM runtime AS full
COPY --from=build /opt/venv /opt/venv
