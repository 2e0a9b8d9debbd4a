"""Files on a disk or an object store: their paths, safe writing, locks, and which of them polytrain wrote."""
