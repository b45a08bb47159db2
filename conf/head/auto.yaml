# By the loss and the number of labels. The options beyond those of dense apply if it picks the shortlist.
defaults:
  - shortlist
  - _self_

name: auto
