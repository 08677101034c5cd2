"""All that is known of earlier formats. They are translated in memory, each time that they are read.

Format 1 is what gptlet 0.1 wrote. 0.2 wrote format 2 for pairs, lines and several fields, and 0.3 wrote format 3.
"""
