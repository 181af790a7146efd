"""Turns an analysis into text and pictures."""
