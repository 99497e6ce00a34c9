"""Files and vendor folders, read into an AnnData."""
