"""The command line. Each command is a module whose `add(subparsers)` adds a parser and sets its `run`."""
