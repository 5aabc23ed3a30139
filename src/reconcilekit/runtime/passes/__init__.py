"""One pass: its lifecycle, its context, its copy of the object and its children."""
