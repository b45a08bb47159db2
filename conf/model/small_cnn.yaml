# A small convolutional network for small images, quick on a CPU; see docs/reference.md.
kind: small_cnn
width: 64 # Channels of the first learnt layer; later ones have twice as many.
dim: 512
scale: 0.25 # Multiplies the scores. Lk's margin is fixed at 1, so tune this with the learning rates.
shift: 1 # Training moves each image by up to this many pixels.
flip: true # Training mirrors images at random; evaluation averages an image and its mirror.
