# Builds all scores.
name: dense
init: auto # Label vectors start from their rows' mean embedding and their text (mean), their text alone (text), or at random.
init_norm: auto
label_text_weight: 0.4 # Of a label's text against its rows' mean.
