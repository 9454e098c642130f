"""Gradients. A backward pass is made of products too, so it can be differentiated again."""
