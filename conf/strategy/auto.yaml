# single for one device; otherwise ddp, or sharded from 10,000 labels.
name: auto
