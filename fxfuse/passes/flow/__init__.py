"""Reads a graph as ATen calls on values, with what they alias and write."""
