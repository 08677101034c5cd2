"""All that surrounds the loop: a run's plan, its folder and its files. Read plan.py, and then run.py."""
