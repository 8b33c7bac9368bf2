"""Reading, colour, resizing and similarity of images."""
