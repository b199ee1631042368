"""Finding seeds in an image and cropping them. Training and the line share this code."""
