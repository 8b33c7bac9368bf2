"""Using a trained model: scoring, resizing and exporting."""
