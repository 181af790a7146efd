"""Rolls a loop of chunks that the model wrote, and Dynamo unrolled, into a stream with the same turns."""
