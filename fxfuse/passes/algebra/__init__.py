"""Reads code as sums of products, and costs it as it was written."""
