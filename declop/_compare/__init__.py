"""Copying and comparing the values of one call, for `declop.testing` and for `DECLOP_DEBUG=1`."""
