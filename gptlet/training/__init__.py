"""What the loop in train.py works with: batches, the optimizer, the schedule, evaluation and the recipe."""
