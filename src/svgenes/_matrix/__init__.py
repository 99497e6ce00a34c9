"""From stored arrays to blocks of genes."""
