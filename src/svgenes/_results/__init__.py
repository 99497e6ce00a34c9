"""The only writer, and the only code that knows the stored layout."""
