"""Finds products that need only some diagonals, and proves it from their index arithmetic."""
