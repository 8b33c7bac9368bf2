"""Turns an option file of BasicSR, Real-ESRGAN or traiNNer-redux into an experiment."""
