"""From files to documents and examples, however they were saved. Internal."""
