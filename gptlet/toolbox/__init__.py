"""All that gptlet does beyond the trainer's list. It is built on the trainer, which works with this folder deleted.

Each folder here is a job. commands/train.py shows how they meet the trainer.
"""
