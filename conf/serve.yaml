# python -m topk_train serve model_dir=RUN/model
defaults: [base, _self_]

model_dir: null # The `model` folder of a run.
device: auto # cpu, cuda, cuda:1, …
verify: false # Also compare the checksums of files over 512 MiB.
allow_imports: [] # For a model with your own encoder: the packages that it may be imported from, or true for any.
encoder: null # Instead, a function of no arguments that makes that encoder, as my_package.make_encoder.
host: 127.0.0.1 # 0.0.0.0 serves other machines too.
port: 8000 # 0 takes any free port.
api_key_file: null # Clients must send this file's key, or else $TOPK_TRAIN_API_KEY, as a bearer token.

max_body_bytes: 4194304
max_inputs: 256 # In one request, and in one batch.
max_k: 100
max_listed_labels: 10000 # In `exclude`, and in `only`.
max_pending: 256 # Further requests get 503.
timeout_seconds: 30 # For a body to arrive, and for running requests to finish at shutdown.
