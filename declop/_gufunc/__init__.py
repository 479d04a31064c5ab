"""`gufunc=`: core dimensions, and the rules that follow from the promise to broadcast all others."""
