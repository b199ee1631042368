"""Reading of images, tables and directory listings, and atomic output files."""
