# A probe on the cached features of a pretrained torchvision classifier; see docs/reference.md.
kind: torchvision_frozen
name: resnet18
pretrained: true # torchvision's ImageNet weights; or a safetensors file, or a repository on huggingface.co.
resize: 224 # The side at which the network sees the images; null: as they are.
device: auto # Where the features are computed.
adapt: false # Learn a correction to the features; false gives a linear probe.
hidden: 0 # Hidden units of the correction; 0 makes it linear.
dropout: 0.0
scale: 1.0 # Multiplies the scores.
