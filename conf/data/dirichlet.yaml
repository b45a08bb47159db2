# p is drawn from a Dirichlet distribution and is also the input.
_target_: topk_train.data.sets.dirichlet.load_dirichlet
batch_size: auto
# figure1: Dirichlet(α, α, 1, 1, 1). figure2: Dirichlet(α · (.15, .15, .15, .2, .35)). symmetric: Dirichlet(α, …, α).
setting: figure2
alpha: 64.0
num_labels: 5 # Other counts need the symmetric setting.
train_rows: 10000
val_rows: 1000
test_rows: 1000
outside: [] # Keep only the p on which none of these (l2, l3, l4) is consistent.
k: ${k}
