# Cached vectors of a Hugging Face text encoder, plus a trained bag of words; see docs/reference.md.
kind: hf_frozen
name: sentence-transformers/all-MiniLM-L6-v2 # On huggingface.co, or a folder.
max_length: 128 # Tokens; the rest of a text is dropped.
pooling: auto # mean, cls or last. auto: as a sentence-transformers model states, or else mean.
prefix: "" # Put before every text, for models that expect one.
device: auto # Where the vectors are computed.
word_weight: 1.0 # 0 leaves the bag of words out.
adapt: true # Learn a correction to the frozen vectors.
hidden: 0 # Hidden units of the correction; 0 makes it linear.
dropout: 0.1
scale: 3.0 # Multiplies the scores.
