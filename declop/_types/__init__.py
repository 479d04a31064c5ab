"""How each supported annotation maps to the arguments of a schema.

Reading an annotation gives a `Kind`, which flattens values of that type to schema arguments and rebuilds them.
"""
