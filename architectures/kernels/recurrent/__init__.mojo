"""Layers that keep one state for a sequence: short convolutions, Mamba2 and the gated delta net."""
