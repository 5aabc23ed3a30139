"""The kinds of object that trials create, and how to tell that one is done."""
