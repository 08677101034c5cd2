"""Everything around the training loop: planning, checkpoints, logging and saved models. Read plan.py, then run.py."""
