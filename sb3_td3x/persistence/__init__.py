"""Files: writing format 2, and reading it, format 1 and SB3's own without running their code."""
