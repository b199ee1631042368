"""Detection of germinated and ungerminated seeds in one image."""
