"""One reader per module: `read(source, request)` yields the file's rows as chunks."""
