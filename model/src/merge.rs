//! Writes a model with an adapter folded into its weights.
