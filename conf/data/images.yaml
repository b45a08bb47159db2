# Any image set in ROOT/train/<class>/, with optional val/ and test/; see docs/data.md.
_target_: topk_train.data.sets.image_folders.load_image_folders
root: ???
image_size: 32 # The side that each image's central square is resized to.
val_fraction: 0.1 # Used when there is no val/.
max_rows: null # A cap on each of the three parts, for short runs.
batch_size: auto
