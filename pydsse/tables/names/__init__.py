"""What a table's headings and keys mean: from the user's names to channels and scales."""
