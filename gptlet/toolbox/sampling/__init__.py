"""`gptlet.load` and its `LanguageModel`, compiled decoding, and the search for copies."""
