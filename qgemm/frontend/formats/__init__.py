"""Number formats: elements, their scales, and how values are quantised to them."""
