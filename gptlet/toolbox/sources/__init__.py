"""From each TEXT to the files or datasets that it stands for: folders, globs, URLs and the hub."""
