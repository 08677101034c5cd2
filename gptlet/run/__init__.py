"""All that surrounds the loop: time, disk and terminal. train.py sees it as `Run`, in run.py. Internal."""
