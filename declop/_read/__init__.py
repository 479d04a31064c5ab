"""Step one: read a class body into one frozen record, the `Definition`."""
