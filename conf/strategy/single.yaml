# One device.
name: single
