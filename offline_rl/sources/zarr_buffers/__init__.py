"""Reads the zarr replay buffers of Diffusion Policy and its descendants."""
