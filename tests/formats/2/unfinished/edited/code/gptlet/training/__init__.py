"""What train.py's loop works with: batches, the optimizer, evaluation and the recipe. No files, clock or terminal."""
