"""From prompts to samples, around the decoding loop in model/generate.py. Read sampler.py first."""
