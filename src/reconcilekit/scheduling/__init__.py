"""Decides which key runs next. No I/O, and the clock is passed in."""
