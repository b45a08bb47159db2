# Every rank holds the whole model.
name: ddp
