"""Device meshes, multi-process communication and compilation."""
