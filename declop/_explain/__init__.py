"""`explain`: what serves each dispatch key of an op, and what a given call would run. No kernel runs here."""
