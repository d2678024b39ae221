"""Generation, on token ids alone."""
