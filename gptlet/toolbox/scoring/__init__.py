"""What a model makes of a text: probabilities, tasks, attention weights and hidden states."""
