"""Deep kernel machines: the infinite-width limit that keeps representation learning."""
