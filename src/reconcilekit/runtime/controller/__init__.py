"""From a watched change to the pass that it asks for."""
