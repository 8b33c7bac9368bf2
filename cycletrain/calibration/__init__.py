"""Measuring a camera from its pictures: alignment, blur, noise and compression."""
