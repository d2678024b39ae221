"""From files of text to cached streams of tokens, for pretraining."""
