"""Experiments on one differentiable function, shared by `check_function` and the doctor."""
