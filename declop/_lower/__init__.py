"""Lowering a `Definition` to a schema, and to the `Signature` that converts between Python values and its arguments."""
