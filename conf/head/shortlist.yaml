# Approximate: scores each row against a few clusters of labels, and the batch's true labels.
defaults:
  - dense
  - _self_

name: shortlist
cluster_size: auto
probes: auto # Clusters scored per row at the start.
max_probes: auto
min_support_found: 0.8 # Probes rise while audits find less of the exact support than this.
max_candidates: auto # The most labels that a row pushes down.
recluster_every: auto # Steps.
refresh_every: auto # Steps between updates of the centroids.
audit_every: auto # Steps.
