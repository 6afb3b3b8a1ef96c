"""Episodes in replay buffers and on disk, and the files of other tools."""
