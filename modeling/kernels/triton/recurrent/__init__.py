"""Recurrent layers: Gated DeltaNet, KDA, Mamba-2 and their causal convolutions."""
