"""The algebra of types: how each kind of annotation lowers to schema slots, flattens and rebuilds."""
