"""Proofs about sizes, indices and the conditions on them. They know nothing of any rewrite."""
