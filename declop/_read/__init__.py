"""Reading a class body into one frozen record, the `Definition`. Most DefinitionErrors are raised here."""
