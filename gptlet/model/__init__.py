"""GPT-2 itself: the network, its cache, the decode loop and the folder format. Internal."""
