# lk_ranked; or lk_smooth for under 10,000 labels with eight or more a row.
name: auto
