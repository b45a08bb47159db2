# A log of user, item and time, for predicting each user's next item. See docs/guides/recommending.md.
_target_: topk_train.data.sets.interactions.load_interactions
batch_size: auto

train: null  # the whole log, in any order: a path, a glob or a list

# Reading. null: found from the content, or by the usual names.
user_column: null
item_column: null
time_column: null  # numbers, or ISO 8601 dates
format: auto
encoding: null
delimiter: null
column_names: null  # for a table with no header, such as [user,item,time]

# The split. By default, each user's last item tests, and the one before it validates.
split_time: null  # instead, every event from this time on tests, and the latest before it validate
hold_out_test: true  # false: all events train but the last of some users, which validate
val_fraction: 0.05  # of the events before split_time, or of the users with hold_out_test=false
val_max_rows: 50000
split_seed: 0

recency: 0.8  # an item weighs (1 + the items after it)^-recency
max_history: 50  # older items weigh nothing, and are still excluded
allow_repeats: false  # also rank the items that the user has seen
