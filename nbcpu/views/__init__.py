"""Text, pictures, pages and traces of the records."""
