"""Pure rules that span several processes."""
