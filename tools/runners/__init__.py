"""The workflows behind the commands that run a machine or a recording."""
