"""Ops on DTensors: the `sharding` rule, and what is derived where none is written."""
