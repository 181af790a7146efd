"""Whatever is made large and then reduced away runs block by block."""
