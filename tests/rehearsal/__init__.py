"""Checks of the GPU path that need no GPU. They use private torch and triton APIs, so they stay out of the package."""
