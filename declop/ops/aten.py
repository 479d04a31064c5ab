"""Other namespaces need no file. This one has one because pyright warns of a stub that has no source beside it."""

from .._imported.namespaces import fill as _fill

_fill(globals())
