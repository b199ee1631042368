"""The workflows of the germination commands, and their tables, images and reports."""
