# CIFAR-100; see docs/data.md.
_target_: topk_train.data.sets.cifar.load_cifar100
root: null # The official archive or its folder, or train/ and test/ class folders. null: cifar100 in the data root.
download: true # Fetch the archive if root does not hold it.
label_noise: 0.0 # The share of training and validation labels swapped for another of their superclass.
val_fraction: 0.05
max_rows: null # A cap on each of the three parts, for short runs.
batch_size: auto
