"""Step two: lower a `Definition` to a schema, and to the `Signature` that converts between values and slots."""
