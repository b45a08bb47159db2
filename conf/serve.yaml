# python -m topk_train serve model_dir=RUN/model
defaults: [base, _self_]

model_dir: null # The `model` folder of a run, or a link to one. SIGHUP swaps in the model that is then there.
device: auto # cpu, cuda, cuda:1, …
verify: false # Also compare the checksums of files over 512 MiB at the start. A swap always does.
allow_imports: [] # For a model with your own encoder: the packages that it may be imported from, or true for any.
encoder: null # Instead, a function of no arguments that makes that encoder, as my_package.make_encoder.
host: 127.0.0.1 # 0.0.0.0 serves other machines too.
port: 8000 # 0 takes any free port.
api_key_file: null # Clients must send this file's key, or else $TOPK_TRAIN_API_KEY, as a bearer token.
admin_key_file: null # This file's key, or else $TOPK_TRAIN_ADMIN_KEY, opens POST /v1/reload.
access_log_file: null # A line of JSON for each request, with no input text; - is standard output.
workers: 1 # Processes that answer. They share the model's weights.
private_copy: true # Serve a copy in $TMPDIR, so that writing over model_dir cannot harm the running server.

max_body_bytes: 4194304
max_inputs: 256 # In one request, and in one batch.
max_k: 100
max_listed_labels: 10000 # In `exclude`, and in `only`.
max_pending: 256 # For each worker. Further requests get 503.
timeout_seconds: 30 # For a request's headers to arrive, for its body, and for running requests to finish at shutdown.
