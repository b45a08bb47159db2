# One of torchvision's classifiers, trained from scratch or fine-tuned; see docs/reference.md.
kind: torchvision
name: resnet18
pretrained: false # true (torchvision's ImageNet weights), a safetensors file, or a repository on huggingface.co.
resize: null # The side at which the network sees the images; null: as they are.
small_stem: false # For ResNets on small images: a 3×3 first layer, with no stride and no pooling.
scale: 1.0 # Multiplies the scores.
shift: 4 # Training moves each image by up to this many pixels.
flip: true # Training mirrors images at random; evaluation averages an image and its mirror.
