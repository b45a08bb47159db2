# A Hugging Face text encoder, trained with the label vectors; see docs/reference.md.
kind: hf_finetuned
name: sentence-transformers/all-MiniLM-L6-v2 # On huggingface.co, or a folder.
max_length: 128 # Tokens; the rest of a text is dropped.
pooling: auto # mean, cls or last. auto: as a sentence-transformers model states, or else mean.
prefix: "" # Put before every text, for models that expect one.
scale: 4.0 # The length of the output vector.
