"""Plays seeded scripts on whichever `comfy_aimdo` is importable, and prints what a client may rely on."""
