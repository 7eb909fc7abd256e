"""Everything that is the same on every engine. Imports no engine and no torch."""
