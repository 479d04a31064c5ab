"""The `.pyi` files that type the imports from `declop.ops`."""
