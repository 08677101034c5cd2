"""What train.py's loop works with: batches, the optimizer, evaluation and the recipe. Internal."""
