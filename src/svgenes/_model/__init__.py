"""Plain records that the layers above share."""
