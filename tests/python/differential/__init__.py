"""Plays seeded random driver calls through cuda-bindings and prints what they answer. It knows nothing of vramp."""
