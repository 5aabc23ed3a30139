"""One pass: its context, its copy of the object, its slot and its outcome."""
