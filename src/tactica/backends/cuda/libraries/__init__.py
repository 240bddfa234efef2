"""Tactics that call NVIDIA's libraries, with loops for whatever those cannot do."""
