"""Using a trained model: sampling, scoring, evaluation tasks and attention maps. Internal."""
