"""The options and the terminal output of each training method."""
