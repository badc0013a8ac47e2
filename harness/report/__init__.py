"""Shows results: in a terminal, as JSON, as HTML, as Markdown."""
