# docs/scaling.md lists the variables. Runs go to the volume `outputs`, and ./data is there to read.
#
#   TRAIN_ARGS="data=files data.train=data/samples/kitchen.csv" docker compose up trainer
#   docker compose up server
name: topk_train

x-service: &service
  build: .
  init: true
  stop_grace_period: 5m # SIGTERM saves a checkpoint first.
  volumes:
    - outputs:/workspace/outputs
    - cache:/workspace/cache
    - ./data:/workspace/data:ro
  environment: # Passed on, if they are set.
    - WANDB_API_KEY
    - WANDB_BASE_URL
    - WANDB_ENTITY
    - WANDB_PROJECT
    - WANDB_MODE

x-node: &node
  <<: *service
  profiles: [two-node]
  command: >-
    --nnodes=2 --nproc-per-node=1 --master-addr=${MASTER_ADDR:-node0} --master-port=${MASTER_PORT:-29500}
    -m topk_train trainer.num_nodes=2 strategy=sharded output_dir=outputs/${RUN_NAME:-run} resume=auto ${TRAIN_ARGS:-}

services:
  trainer:
    <<: *service
    entrypoint: python -m topk_train
    command: output_dir=outputs/${RUN_NAME:-run} resume=auto ${TRAIN_ARGS:-}

  trainer-gpu:
    <<: *service
    profiles: [gpu]
    entrypoint: python -m topk_train
    command: device=cuda trainer.devices=${GPUS:-1} output_dir=outputs/${RUN_NAME:-run} resume=auto ${TRAIN_ARGS:-}
    shm_size: 2gb # For NCCL.
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  node0:
    <<: *node
    entrypoint: torchrun --node-rank=0

  node1:
    <<: *node
    entrypoint: torchrun --node-rank=1

  agent:
    <<: *service
    profiles: [sweep]
    entrypoint: wandb agent --forward-signals
    command: ${SWEEP_ID:-}
    deploy:
      replicas: ${AGENTS:-2}

  server:
    <<: *service
    profiles: [serve]
    entrypoint: python -m topk_train serve
    command: model_dir=outputs/${RUN_NAME:-run}/model host=0.0.0.0 port=8000 ${SERVE_ARGS:-}
    environment: [TOPK_TRAIN_API_KEY, TOPK_TRAIN_ADMIN_KEY]
    ports: ["127.0.0.1:${PORT:-8000}:8000"] # Other machines cannot reach it.
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      start_period: 60s

volumes:
  outputs:
  cache:
