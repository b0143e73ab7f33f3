"""Worker entry points. Importing them does not load torch."""
