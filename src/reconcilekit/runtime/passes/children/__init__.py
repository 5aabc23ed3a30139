"""What a pass does to the children of its object: applies, recreates and prunes them."""
