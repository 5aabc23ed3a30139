"""What a user subclasses and declares."""
