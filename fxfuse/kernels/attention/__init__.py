"""What `window_attention` and `rel_pos_attention` share."""
