"""From a watched change to the pass or call that it asks for."""
